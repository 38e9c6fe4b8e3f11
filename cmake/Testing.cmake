# GoogleTest and Google Benchmark: built from the kit if there is one, and else the system's.

if(MUSTER_KIT)
  block()
    get_directory_property(options COMPILE_OPTIONS)
    set_directory_properties(PROPERTIES COMPILE_OPTIONS "")  # They have their own warnings.
    set(CMAKE_UNITY_BUILD OFF)
    set(INSTALL_GTEST OFF CACHE BOOL "")
    set(BENCHMARK_ENABLE_INSTALL OFF CACHE BOOL "")
    set(BENCHMARK_ENABLE_TESTING OFF CACHE BOOL "")
    set(BENCHMARK_ENABLE_WERROR OFF CACHE BOOL "")
    set(HAVE_POSIX_REGEX 0 CACHE BOOL "")  # These spare it a test program each.
    set(HAVE_GNU_POSIX_REGEX 0 CACHE BOOL "")
    add_subdirectory(${MUSTER_KIT}/googletest kit/googletest EXCLUDE_FROM_ALL SYSTEM)
    add_subdirectory(${MUSTER_KIT}/benchmark kit/benchmark EXCLUDE_FROM_ALL SYSTEM)
    set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")
  endblock()
else()
  find_package(benchmark REQUIRED)
  find_package(GTest REQUIRED)
endif()
