include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

run("${COMPILER}" -std=c++20 -O2 -pthread -I "${ROOT}/include" "${consumer}/core.cpp" -o core)
run("${WORK}/core")
