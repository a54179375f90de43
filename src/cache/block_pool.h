// A page is the keys and values of a run of tokens, and a block is the memory that holds one, on the card or the host.
// This file tracks which block holds each page, and lists the copies that move pages between blocks.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "cache/moves.h"
#include "core/no_copy.h"

namespace ampflash {

// The file that holds a copy of a page in the disk cache.
struct PageFile {
  uint64_t id = 0;  // 0 if there is none
  uint64_t checksum = 0;
};

struct Page {
  Place place;
  int users = 0;                          // how many running sequences use the page; while any do, it stays on the card
  std::list<Page*>::iterator idle_entry;  // its entry in BlockPool::idle_; valid only while on the card with no users
  PageFile file;
  uint32_t version = 0;  // raised whenever the page moves to another block, or a sequence takes it over to overwrite it
};

// Destroying the last reference to a page frees its block of KV cache memory.
using PageRef = std::shared_ptr<Page>;

// The pool must outlive its pages, which give their blocks back when they are destroyed.
class BlockPool : NoCopy {
 public:
  // `blocks` and `host_blocks` are the KV cache's sizes on the card and on the host. The card's last `scratch_blocks`
  // are reserved for keys and values that are needed only during one prefill chunk. Other pages get a reserved block
  // only when no other block is free.
  BlockPool(int blocks, int scratch_blocks, int host_blocks);

  [[nodiscard]] int total_blocks() const { return total_; }
  // How many of the card's blocks are free, not counting the reserved `scratch_blocks`.
  [[nodiscard]] int free_blocks() const { return static_cast<int>(free_.size()); }
  // How many of the card's blocks hold a cached prefix that no running sequence uses.
  [[nodiscard]] int idle_blocks() const { return static_cast<int>(idle_.size()); }
  // How many of the card's blocks could be given to a sequence: all that no running sequence uses.
  [[nodiscard]] int available_blocks() const {
    return free_blocks() + static_cast<int>(free_scratch_.size()) + idle_blocks();
  }
  // For each of the card's blocks, whether it holds a page.
  [[nodiscard]] std::vector<bool> taken_blocks() const;
  [[nodiscard]] int used_host_blocks() const { return touched_host_ - static_cast<int>(free_host_.size()); }
  [[nodiscard]] int first_scratch_block() const { return first_scratch_; }
  [[nodiscard]] bool scratch_is_free() const {
    return first_scratch_ < total_ && first_scratch_ + std::ssize(free_scratch_) == total_;
  }

  // Each of these allocates a block on the card, and returns a page whose `users` is 1. `copy` also schedules a copy
  // of `page`'s contents into that block, which the caller of take_moves() carries out.
  PageRef create();
  PageRef copy(const Page& page);

  // If the page is on the host, this moves it back to the card, where a block must be free.
  void add_user(Page& page);
  void remove_user(Page& page);
  // Moves one page to the host: the one that has had no users for longest. Returns false if every page on the card has
  // a user, or the host is full.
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
  std::vector<int32_t> free_host_;  // host blocks that were used before and are free again
  std::list<Page*> idle_;           // pages on the card that no sequence uses, longest unused first
  CacheMoves moves_;
};

}  // namespace ampflash
