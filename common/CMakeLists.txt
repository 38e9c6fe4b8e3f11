add_library(muster_common STATIC agent_folder.cc cuda_driver.cc histogram.cc launchers.cc
            layout.cc layout_fit.cc lending.cc made_groups.cc name.cc op_shape.cc ops.cc pauses.cc
            rank_filter.cc text.cc what_if.cc)
target_include_directories(muster_common PUBLIC ${PROJECT_SOURCE_DIR} include)
target_link_libraries(muster_common PUBLIC ${CMAKE_DL_LIBS})
