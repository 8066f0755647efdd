cmake_minimum_required(VERSION 3.16)
project(add C)
find_package(packrt 0.1 REQUIRED)

add_executable(add add.c)
target_link_libraries(add packrt::packrt)

add_executable(add_static add.c)
target_link_libraries(add_static packrt::static)
