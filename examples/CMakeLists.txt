# The C++ examples, as a project that uses an installed opsmith.

cmake_minimum_required(VERSION 3.24)
project(opsmith_examples LANGUAGES CXX)

find_package(opsmith REQUIRED)

foreach(example train_embeddings train_raw_ids serve_embeddings planned_layers build_program
                run_program serve_recommender generate_tokens many_cores)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE opsmith::opsmith)
endforeach()
