// One linear module as a checkpoint stores it, behind one way of reading it.
#pragma once

#include <optional>
#include <string>

#include "weights/checkpoint.h"

namespace ampflash {

class StoredLinear {
 public:
  // Throws, naming the tensor, unless the module is stored whole and in a supported way.
  StoredLinear(const Checkpoint& checkpoint, std::string module, int outputs, int inputs);

  [[nodiscard]] const std::string& module() const { return module_; }
  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }
  [[nodiscard]] int outputs() const { return outputs_; }
  [[nodiscard]] int inputs() const { return inputs_; }
  [[nodiscard]] bool is_int4() const { return packing_.has_value(); }
  [[nodiscard]] int group_size() const { return group_size_; }
  [[nodiscard]] bool has_zeros() const { return zeros_.has_value(); }
  [[nodiscard]] DType scale_type() const { return scales_.type; }

  void prefetch() const;
  [[nodiscard]] bool same_floats_as(const StoredLinear& other) const;

  // A word is eight int4 codes, the first lowest, or two bf16 values. Word r of output o goes to
  // destination[r * word_stride + o * output_stride], both counted from the first one asked for.
  struct WordBlock {
    int first_output;
    int outputs;
    int first_word;
    int words;
  };
  void copy_words(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const;

  [[nodiscard]] float scale(int output, int input) const;
  [[nodiscard]] uint32_t zero(int output, int input) const;

 private:
  void open_int4(const Quantization& quantization);
  [[nodiscard]] int find_group_size(const std::string& scales_name, int configured) const;
  void refuse_act_order() const;
  [[nodiscard]] bool all_zeros_are_symmetric() const;
  [[nodiscard]] uint32_t converted_word(int output, int word) const;

  const Checkpoint* checkpoint_;
  std::string module_;
  int outputs_;
  int inputs_;
  std::optional<Packing> packing_;
  int group_size_ = 0;
  TensorView values_;  // floats or codes
  TensorView scales_;
  std::optional<TensorView> zeros_;
};

}  // namespace ampflash
