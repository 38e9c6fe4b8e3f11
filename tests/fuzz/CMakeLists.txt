# One program holds every fuzzer. Clang builds it beside the rest, so it links the plain generated
# code and compiles only what it fuzzes.
find_program(FUZZ_COMPILER NAMES clang++-19 clang++)
if(NOT FUZZ_COMPILER OR MUSTER_SANITIZE)
  add_test(NAME Fuzz COMMAND ${CMAKE_COMMAND} -E echo "Skipped: it needs clang++, and a plain build")
  set_tests_properties(Fuzz PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  return()
endif()
find_package(nlohmann_json REQUIRED)

set(fuzzed client/dumps/dump.cc client/dumps/dumped_job.cc client/dumps/history.cc
  client/dumps/json.cc client/dumps/pickle.cc client/dumps/plain_data.cc
  common/histogram.cc common/layout.cc common/made_groups.cc common/name.cc
  common/rank_filter.cc common/text.cc control/flags/deepspeed_config.cc
  control/measurements/expert_sums.cc control/os/network.cc worker/agent/reporting/batcher.cc
  worker/agent/reporting/load_reader.cc
  worker/agent/reporting/page_reader.cc worker/agent/reporting/py_spy.cc
  worker/agent/reporting/stack_reader.cc worker/agent/reporting/worker_page.cc
  worker/agent/reporting/op_sequences.cc worker/agent/loop/worker_port.cc worker/ipc/messages.cc
  worker/ipc/socket.cc)
list(TRANSFORM fuzzed PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(fuzzed_code OBJECT ${fuzzed})
set_target_properties(fuzzed_code PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(fuzzed_code PRIVATE -fsanitize=fuzzer-no-link)
target_link_libraries(fuzzed_code PUBLIC muster_control muster_ipc nlohmann_json::nlohmann_json)

add_executable(fuzzer dumps.cc layouts.cc main.cc messages.cc pages.cc settings.cc)
target_link_libraries(fuzzer PRIVATE fuzzed_code)
# The plain libraries have the fuzzed code too. The first definition, which is the fuzzed one, wins.
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer,address,undefined LINKER:-z,muldefs)

set(instead sh ${CMAKE_CURRENT_SOURCE_DIR}/instead.sh)
foreach(target fuzzed_code fuzzer)
  target_compile_options(${target} PRIVATE -O0 -g1 -fsanitize=address,undefined
                         -fno-sanitize-recover=all -Wno-unknown-warning-option)
  set_target_properties(${target} PROPERTIES CXX_COMPILER_LAUNCHER "${instead};${FUZZ_COMPILER}"
                        CXX_LINKER_LAUNCHER "${instead};${FUZZ_COMPILER}")
endforeach()

# About a second each. `make fuzz` runs them for longer.
foreach(run layout:3000 filter:3000 page:400 message:1000 deepspeed:1000 address:10000
        dump:3000)
  string(REPLACE : ";" run ${run})
  list(POP_FRONT run name count)
  add_test(NAME Fuzz.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh
           $<TARGET_FILE:fuzzer> ${name} -seed=1 -runs=${count})
endforeach()
