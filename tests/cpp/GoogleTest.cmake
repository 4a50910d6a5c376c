# Defines GTest::gtest_main: from the source that `make` installs beside its other tools, or else from
# the system's package.

set(OPSMITH_GTEST_SOURCE "" CACHE PATH "A folder with GoogleTest's include/ and src/")
if(NOT OPSMITH_GTEST_SOURCE)
  find_package(GTest 1.12 CONFIG REQUIRED)
  return()
endif()

add_library(gtest_main STATIC
  ${OPSMITH_GTEST_SOURCE}/src/gtest-all.cc ${OPSMITH_GTEST_SOURCE}/src/gtest_main.cc)
add_library(GTest::gtest_main ALIAS gtest_main)
target_include_directories(gtest_main SYSTEM PUBLIC ${OPSMITH_GTEST_SOURCE}/include
  PRIVATE ${OPSMITH_GTEST_SOURCE})
target_compile_options(gtest_main PRIVATE -O0)
target_link_libraries(gtest_main PUBLIC Threads::Threads)
set_target_properties(gtest_main PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
