// Where each page lies, on the card or on the host, and the copies that take it there.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "cache/moves.h"

namespace ampflash {

struct Page {
  Place place;
  int users = 0;                          // running sequences, which keep it on the card
  std::list<Page*>::iterator idle_entry;  // while it is on the card with no users
};

// A page's block is free again when its last reference goes.
using PageRef = std::shared_ptr<Page>;

// It must outlive its pages.
class BlockPool {
 public:
  // The card's last `scratch_blocks` are handed out only when no other block is free.
  BlockPool(int blocks, int scratch_blocks, int host_blocks);
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;
  ~BlockPool() = default;

  [[nodiscard]] int total_blocks() const { return total_; }
  // Apart from the scratch blocks.
  [[nodiscard]] int free_blocks() const { return static_cast<int>(free_.size()); }
  // Those of the card that are only cached.
  [[nodiscard]] int idle_blocks() const { return static_cast<int>(idle_.size()); }
  // Those of the card that no running sequence uses.
  [[nodiscard]] int available_blocks() const {
    return free_blocks() + static_cast<int>(free_scratch_.size()) + idle_blocks();
  }
  [[nodiscard]] int used_host_blocks() const { return touched_host_ - static_cast<int>(free_host_.size()); }
  [[nodiscard]] int first_scratch_block() const { return first_scratch_; }
  [[nodiscard]] bool scratch_is_free() const {
    return first_scratch_ < total_ && first_scratch_ + std::ssize(free_scratch_) == total_;
  }

  // These take a free block, and return a page with one user.
  PageRef create();
  PageRef copy(const Page& page);

  // Takes a free block if the page is on the host.
  void add_user(Page& page);
  void remove_user(Page& page);
  // Moves the page that has been idle longest to the host. False if there is none, or no room.
  bool spill();

  CacheMoves take_moves();

 private:
  Place take_block();
  void give_back(Place place);
  void move(Page& page, Place to);

  int total_;
  int first_scratch_;
  int host_blocks_;
  int touched_host_ = 0;
  std::vector<int32_t> free_;
  std::vector<int32_t> free_scratch_;
  std::vector<int32_t> free_host_;  // of the touched ones
  std::list<Page*> idle_;           // longest idle first
  CacheMoves moves_;
};

}  // namespace ampflash
