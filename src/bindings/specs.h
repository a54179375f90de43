// Reads the dataclasses of python/ampflash/specs.
#pragma once

#include "bindings/fields.h"
#include "runtime/spec.h"
#include "scheduler/request.h"

namespace ampflash::bindings {

std::vector<std::string> strings_of(const std::vector<nb::bytes>& texts);
EngineSpec read_engine_spec(nb::handle object);
Request read_request(nb::handle object);
// Makes a new Grammar from a Python GrammarSpec. Returns null for None.
std::shared_ptr<Grammar> read_grammar(nb::handle object);

void read_checkpoint(Fields& fields, CheckpointSpec& spec);
void read_models(Fields& fields, EngineSpec& spec);

}  // namespace ampflash::bindings
