// Copies the dataclasses of python/ampflash/specs into C++ structs, field by field.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string_view>
#include <variant>

#include "core/errors.h"

namespace ampflash::bindings {

namespace nb = nanobind;

class Fields;

// Fills a struct from one dataclass.
template <typename T>
using Reader = void (*)(Fields&, T&);

// The strings of a Python Literal, and the C++ value of each.
template <typename T>
using Choices = std::initializer_list<std::pair<std::string_view, std::type_identity_t<T>>>;

// One of the dataclasses that a field of type `A | B` may hold, and the function that reads it.
template <typename T>
struct Alternative {
  const char* class_name;
  Reader<T> reader;
};
template <typename T>
Alternative(const char*, Reader<T>) -> Alternative<T>;

// A dataclass instance that is being read.
class Fields {
 public:
  // Builds a T from a Python dataclass. Throws if `reader` leaves a field unread, unless Python marks it PYTHON_ONLY.
  // That catches a field that was added in Python and forgotten in C++.
  template <typename T>
  static T read_all(nb::handle object, Reader<T> reader) {
    Fields fields(object);
    T result{};
    reader(fields, result);
    fields.check_all_read();
    return result;
  }

  // Returns the field as a Python object, and marks it as read. Use it for a type that `read` does not cover.
  nb::object take(const char* name) {
    unread_.discard(name);
    return object_.attr(name);
  }

  template <typename T>
  void read(const char* name, T& field) {
    if (!nb::try_cast(take(name), field)) throw InvalidRequest(concat(name, " is out of range or of a wrong type"));
  }

  template <typename T>
  void read(const char* name, T& field, Choices<T> choices) {
    const auto choice = nb::cast<std::string>(take(name));
    const auto* found = std::ranges::find(choices, choice, &std::pair<std::string_view, T>::first);
    if (found == choices.end()) throw InvalidRequest(concat(name, " cannot be ", choice));
    field = found->second;
  }

  // Reads a field that holds a dataclass, or a tuple of them (into a std::vector). If the Python field may be None,
  // `field` is a std::optional.
  template <typename Field, typename T>
  void read(const char* name, Field& field, Reader<T> reader) {
    convert(take(name), field, reader);
  }

  // Reads a Python field of type `A | B` into a std::variant, choosing by class name. None becomes std::monostate.
  template <typename... Members, typename... T>
  void read_union(const char* name, std::variant<Members...>& field, Alternative<T>... alternatives) {
    convert_union(take(name), name, field, alternatives...);
  }
  // Reads a Python field of type `tuple[A | B, ...]` into a vector of variants.
  template <typename Variant, typename... T>
  void read_union(const char* name, std::vector<Variant>& field, Alternative<T>... alternatives) {
    for (const nb::handle element : take(name)) convert_union(element, name, field.emplace_back(), alternatives...);
  }

  template <typename T>
  static void convert(nb::handle value, T& field, Reader<T> reader) {
    field = read_all(value, reader);
  }
  template <typename Element, typename T>
  static void convert(nb::handle value, std::vector<Element>& field, Reader<T> reader) {
    for (const nb::handle element : value) convert(element, field.emplace_back(), reader);
  }
  template <typename Value, typename T>
  static void convert(nb::handle value, std::optional<Value>& field, Reader<T> reader) {
    if (!value.is_none()) convert(value, field.emplace(), reader);
  }

 private:
  explicit Fields(nb::handle object) : object_(object), unread_(nb::handle(object.attr("__dict__"))) {}

  static std::string class_name(nb::handle object) { return nb::cast<std::string>(object.type().attr("__name__")); }

  template <typename... Members, typename... T>
  static void convert_union(nb::handle value, const char* name, std::variant<Members...>& field,
                            Alternative<T>... alternatives) {
    if (value.is_none() && (std::is_same_v<Members, std::monostate> || ...)) return;
    const std::string type = class_name(value);
    const auto read_if_named = [&](auto alternative) {
      if (type == alternative.class_name) field = read_all(value, alternative.reader);
      return type == alternative.class_name;
    };
    if (!(read_if_named(alternatives) || ...)) throw Error(concat("the bindings cannot read ", type, " as ", name));
  }

  void check_all_read() const {
    for (const nb::handle name : unread_) {
      if (object_.attr("__dataclass_fields__")[name].attr("metadata").attr("get")("python_only").is_none())
        throw Error(concat("the bindings do not read ", class_name(object_), ".", nb::cast<std::string>(name),
                           "; read it in src/bindings, or mark it PYTHON_ONLY"));
    }
  }

  nb::handle object_;
  nb::set unread_;
};

}  // namespace ampflash::bindings
