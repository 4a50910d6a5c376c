# The C++ examples, as a project that uses an installed opsmith.

cmake_minimum_required(VERSION 3.24)
project(opsmith_examples LANGUAGES CXX)

find_package(opsmith REQUIRED)

add_executable(train_embeddings train_embeddings.cpp)
target_link_libraries(train_embeddings PRIVATE opsmith::opsmith)
