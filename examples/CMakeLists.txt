cmake_minimum_required(VERSION 3.28)
project(ampflash_examples LANGUAGES CXX)

find_package(ampflash 0.1 REQUIRED)

add_executable(attention attention.cpp)
target_link_libraries(attention PRIVATE ampflash::kernels)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE ampflash::engine)
