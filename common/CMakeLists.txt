add_library(muster_common STATIC histogram.cc layout.cc ops.cc rank_filter.cc text.cc)
target_include_directories(muster_common PUBLIC ${PROJECT_SOURCE_DIR} include)
