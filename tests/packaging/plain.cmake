include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

run("${COMPILER}" -std=c++20 -O2 -pthread -I "${ROOT}/include" "${consumer}/core.cpp" -o core)
run("${WORK}/core")

foreach(flag -ffast-math -Ofast -ffinite-math-only)
  set(preprocess "${COMPILER}" -std=c++20 -E -o lines -I "${ROOT}/include" "${consumer}/core.cpp" ${flag})
  run_to_failure("Add -fno-fast-math after them" ${preprocess})
  run(${preprocess} -fno-fast-math)
endforeach()
