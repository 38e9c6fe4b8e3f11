target_sources(control_test PRIVATE facts_test.cc page_reader_test.cc worker_port_test.cc)

# For tests/e2e/test_text.py.
add_executable(labeller labeller.cc)
target_compile_options(labeller PRIVATE -O0)
target_link_libraries(labeller PRIVATE Muster::muster)
