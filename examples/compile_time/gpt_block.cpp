// All that a GPT block sends, in both directions. Nothing here runs: if it compiles, it holds.
#include <utility>

#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

using namespace tessera;

// [block]
template <class Strategy, class Block = models::GptBlock<Cpu, float, Strategy>>
constexpr Plan gpt_block = plan_of<decltype(std::declval<Block>()(placeholder<typename Block::Activations>()))>;

// Tensor parallel makes two all-reduces each way, and nothing else.
constexpr Plan megatron = gpt_block<nn::TensorParallel>;
static_assert(megatron.count(Collective::all_reduce) == 2 && megatron.collectives() == 2);
static_assert(megatron.backward().count(Collective::all_reduce) == 2 && megatron.backward().collectives() == 2);

// Data parallel sends nothing until the optimizer's step.
static_assert(!gpt_block<nn::DataParallel>.communicates() && !gpt_block<nn::DataParallel>.backward().communicates());
// [block]
