find_package(Python REQUIRED COMPONENTS Interpreter)
# Only headers and one library are needed. PyTorch's own CMake package would also demand CUDA.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_directory OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_library(torch_cpu torch_cpu PATHS ${torch_directory}/lib REQUIRED NO_DEFAULT_PATH NO_CACHE)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_torch MODULE ${sources})
# PyTorch's headers take longer than any one file here, so all are compiled as one unit. Each file
# also compiles alone, which `make test-bindings` checks.
set_target_properties(opsmith_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(opsmith_torch PRIVATE .)
target_include_directories(opsmith_torch SYSTEM PRIVATE ${torch_directory}/include)
target_compile_definitions(opsmith_torch PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_link_libraries(opsmith_torch PRIVATE opsmith opsmith_internal ${torch_cpu})
# Drops the OpenMP runtime: these operators run on PyTorch's threads.
target_link_options(opsmith_torch PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--as-needed>)
# PyTorch is loaded first, wherever it is installed.
set_target_properties(opsmith_torch PROPERTIES SKIP_BUILD_RPATH ON)

install(TARGETS opsmith_torch DESTINATION opsmith COMPONENT python EXCLUDE_FROM_ALL)
# A libtorch server needs only this header beside the library.
install(FILES ${PROJECT_SOURCE_DIR}/include/opsmith/fbgemm_plugin.h
  DESTINATION opsmith/include/opsmith COMPONENT python EXCLUDE_FROM_ALL)
