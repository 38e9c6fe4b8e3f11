add_executable(moe_layer moe_layer.cc)
target_link_libraries(moe_layer PRIVATE Muster::muster)
