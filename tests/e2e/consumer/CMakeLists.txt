# A trainer's own project, which knows Muster only as it is installed.
cmake_minimum_required(VERSION 3.25)
project(Trainer CXX)

find_package(Muster 0.1 REQUIRED)
add_executable(trainer ../../../examples/moe_layer.cc)
target_link_libraries(trainer PRIVATE Muster::muster)
