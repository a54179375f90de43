// Reading the attributes of Python objects.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "core/errors.h"

namespace ampflash::bindings {

namespace nb = nanobind;

template <typename T>
void read(nb::handle object, const char* name, T& field) {
  if (!nb::try_cast(object.attr(name), field))
    throw InvalidRequest(concat(name, " is out of range or of a wrong type"));
}

template <typename Enum>
Enum read_choice(nb::handle object, const char* name, const std::map<std::string, Enum>& choices) {
  return choices.at(nb::cast<std::string>(object.attr(name)));
}

}  // namespace ampflash::bindings
