// How a product is shared among blocks.
//
// A job is one strip of outputs for one block of rows, and takes a step for each tile. All steps stand in one line,
// and each block takes an equal piece of it, so that any shape fills any card:
//
//   jobs    |  0           |  1           |  2           |
//   pieces  |  0     |  1     |  2     |  3     |  4     |
//
// With one block of rows the pieces depend on the matrix and the card alone, so a row's sum does not depend on the
// other rows.
#pragma once

namespace ampflash::cuda {

struct Job {
  int strip;
  int row_block;
};

struct WorkSplit {
  int strips;
  int row_blocks;
  int steps;  // of each job
  int pieces;

  [[nodiscard]] __host__ __device__ int total_steps() const { return strips * row_blocks * steps; }

  // The first `total % pieces` pieces are one step longer.
  [[nodiscard]] __device__ int first_step(int piece) const {
    return piece * (total_steps() / pieces) + min(piece, total_steps() % pieces);
  }

  [[nodiscard]] __device__ int piece_of(int step) const {
    const int shorter = total_steps() / pieces;
    const int longer_pieces = total_steps() % pieces;
    return step < longer_pieces * (shorter + 1) ? step / (shorter + 1) : (step - longer_pieces) / shorter;
  }

  [[nodiscard]] __device__ Job job(int index) const { return {index % strips, index / strips}; }
};

}  // namespace ampflash::cuda
