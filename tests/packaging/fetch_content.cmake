include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

# A repository of the working tree as it is, committed or not. Inside a git hook, the environment names another one.
find_package(Git REQUIRED)
foreach(variable GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE)
  unset(ENV{${variable}})
endforeach()
foreach(entry CMakeLists.txt LICENSE cmake examples include tests)
  file(COPY "${ROOT}/${entry}" DESTINATION "${WORK}/repository")
endforeach()
set(git "${GIT_EXECUTABLE}" -C repository -c user.name=Test -c user.email=test@example.invalid -c commit.gpgsign=false)
run(${git} init --quiet --initial-branch=main)
run(${git} add .)
run(${git} commit --quiet --message Snapshot)

consume(build core "-DGIT_URL=file://${WORK}/repository")
