#include "cache/block_pool.h"

#include <stdexcept>
#include <utility>

namespace ampflash {

BlockPool::BlockPool(int blocks, int scratch_blocks, int host_blocks)
    : total_(blocks), first_scratch_(blocks - scratch_blocks), host_blocks_(host_blocks) {
  for (int block = blocks - 1; block >= 0; --block) give_back({block});
}

std::vector<bool> BlockPool::taken_blocks() const {
  std::vector<bool> taken(total_, true);
  for (const int32_t block : free_) taken[block] = false;
  for (const int32_t block : free_scratch_) taken[block] = false;
  return taken;
}

PageRef BlockPool::create() {
  return {new Page{take_block(), 1}, [this](const Page* page) {
            if (page->users == 0 && !page->place.on_host) idle_.erase(page->idle_entry);
            give_back(page->place);
            delete page;
          }};
}

PageRef BlockPool::copy(const Page& page) {
  PageRef twin = create();
  // To free a block for the twin, `page` itself may just have been moved to the host. If the twin got the block that
  // `page` left, that block already holds the right contents, and no copy is needed.
  const bool is_there = !moves_.copies.empty() && moves_.copies.back() == CacheMoves::Copy{twin->place, page.place};
  if (!is_there) moves_.copies.push_back({page.place, twin->place});
  return twin;
}

void BlockPool::add_user(Page& page) {
  if (page.place.on_host) {
    move(page, take_block());
  } else if (page.users == 0) {
    idle_.erase(page.idle_entry);
  }
  ++page.users;
}

void BlockPool::remove_user(Page& page) {
  if (--page.users == 0) page.idle_entry = idle_.insert(idle_.end(), &page);
}

bool BlockPool::spill() {
  if (idle_.empty() || used_host_blocks() == host_blocks_) return false;
  if (free_host_.empty()) {
    free_host_.push_back(touched_host_++);
    moves_.host_blocks = touched_host_;
  }
  move(*idle_.front(), {free_host_.back(), true});
  free_host_.pop_back();
  idle_.pop_front();
  return true;
}

CacheMoves BlockPool::take_moves() { return std::exchange(moves_, {}); }

Place BlockPool::take_block() {
  std::vector<int32_t>& blocks = free_.empty() ? free_scratch_ : free_;
  if (blocks.empty()) throw std::logic_error("the cache was asked for more blocks than it has");
  const Place place{blocks.back()};
  blocks.pop_back();
  return place;
}

void BlockPool::give_back(Place place) {
  (place.on_host ? free_host_ : place.block < first_scratch_ ? free_ : free_scratch_).push_back(place.block);
}

void BlockPool::move(Page& page, Place to) {
  moves_.copies.push_back({page.place, to});
  give_back(std::exchange(page.place, to));
  ++page.version;
}

}  // namespace ampflash
