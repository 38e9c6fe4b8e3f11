# Builds parts of the product a second time, under ThreadSanitizer, beside the plain ones.

# Older sanitizers cannot start under the wide address randomisation of newer kernels.
execute_process(COMMAND setarch --addr-no-randomize true RESULT_VARIABLE cannot_fix_addresses
                OUTPUT_QUIET ERROR_QUIET)
set(MUSTER_FIXED_ADDRESSES "")
if(NOT cannot_fix_addresses)
  set(MUSTER_FIXED_ADDRESSES setarch --addr-no-randomize)
endif()

function(muster_under_tsan target)
  target_compile_options(${target} PRIVATE -O0 -g1 -fsanitize=thread)
  target_link_options(${target} PRIVATE -fsanitize=thread)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE 0
                        CROSSCOMPILING_EMULATOR "${MUSTER_FIXED_ADDRESSES}")
endfunction()

# Adds the object library tsan_`original`, from its sources but those that match EXCLUDE. It is
# compiled as on a machine with no CUDA, and clang-tidy is left to read the original.
function(muster_tsan_copy original)
  cmake_parse_arguments(COPY "" EXCLUDE "" ${ARGN})
  get_target_property(folder ${original} SOURCE_DIR)
  get_target_property(sources ${original} SOURCES)
  if(COPY_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${COPY_EXCLUDE})
  endif()
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
  set(copy tsan_${original})
  add_library(${copy} OBJECT ${sources})
  muster_under_tsan(${copy})
  set_target_properties(${copy} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(${copy} SYSTEM PRIVATE $<TARGET_PROPERTY:${original},INCLUDE_DIRECTORIES>)
  target_compile_definitions(${copy} PRIVATE
    $<FILTER:$<TARGET_PROPERTY:${original},COMPILE_DEFINITIONS>,EXCLUDE,CUDA|SIMULATED>)
  add_dependencies(${copy} muster_generated)
endfunction()
