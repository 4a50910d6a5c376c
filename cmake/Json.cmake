# Sets json_include_directory to nlohmann/json's headers: the system's, the copy that pip installs
# as a build requirement, or a download. No public header includes them.

find_path(json_include_directory nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include NO_CACHE)
if(NOT json_include_directory)
  include(FetchContent)
  # SOURCE_SUBDIR names a folder with no CMake project, so only the files are fetched.
  FetchContent_Declare(json GIT_REPOSITORY https://github.com/nlohmann/json.git GIT_TAG v3.12.0
    GIT_SHALLOW ON SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(json)
  set(json_include_directory ${json_SOURCE_DIR}/include)
endif()
