// An image in a prompt. python/ampflash/specs/vision.py explains the fields.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace ampflash {

struct Image {
  int first = 0;
  int columns = 0;
  int rows = 0;
  std::vector<uint8_t> pixels;
  std::array<uint32_t, 8> digest{};
  bool bidirectional = true;  // its tokens all attend to each other; Engine::submit copies this from the VisionSpec

  [[nodiscard]] int tokens() const { return columns * rows; }
  [[nodiscard]] int end() const { return first + tokens(); }
};

}  // namespace ampflash
