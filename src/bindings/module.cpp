#include "bindings/module.h"

#include <nanobind/nanobind.h>

#include "core/errors.h"
#include "engine/sleep.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  const nb::exception<ampflash::Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<ampflash::InvalidRequest> invalid_request(module, "InvalidRequest", error);
  const nb::exception<ampflash::OutOfMemory> out_of_memory(module, "OutOfMemory", error);
  const nb::exception<ampflash::SleepError> sleep_error(module, "SleepError", error);
  ampflash::bindings::bind_cards(module);
  ampflash::bindings::bind_engine(module);
  ampflash::bindings::bind_attention(module);
  ampflash::bindings::bind_grammar(module);
  ampflash::bindings::bind_lookup(module);
}
