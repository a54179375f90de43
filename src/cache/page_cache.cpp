#include "cache/page_cache.h"

#include <algorithm>

namespace ampflash {
namespace {

// How many KV cache blocks to reserve for keys and values that are needed only during one prefill chunk. A very small
// cache reserves none, and prefills in shorter chunks instead.
int scratch_blocks(const CacheLayout& layout, int blocks) {
  return 4 * layout.scratch_blocks() <= blocks ? layout.scratch_blocks() : 0;
}

bool outlives_chunk(const CacheGroup& group, int page, std::span<const int> lasting) {
  return group.scratch_stride == 0 || std::ranges::any_of(lasting, [&](int length) {
           return page >= group.first_page(length) && page * group.page_tokens < length;
         });
}

}  // namespace

PageCache::PageCache(const CacheLayout& layout, const MemoryPlan& plan)
    : layout_(layout), pool_(plan.blocks, scratch_blocks(layout, plan.blocks), plan.host_blocks), prefixes_(layout) {}

SequencePages PageCache::resume(Match match) {
  SequencePages pages = std::move(match.pages);
  pages.groups.resize(layout_.groups().size());
  pages.first_scratch_block = pool_.first_scratch_block();

  // The sequence shares its pages with the prefix cache, except each group's last page. That one must be writable,
  // because the sequence appends to it, and a drafter may rewrite the entry of the last cached token.
  std::vector<Page*> on_host;
  std::vector<PageRef*> last_pages;
  for (size_t index = 0; index < pages.groups.size(); ++index) {
    SequencePages::Run& run = pages.groups[index];
    int number = run.first_page;
    for (PageRef& page : run.pages) {
      if (++number * layout_.groups()[index].page_tokens >= match.length) {
        last_pages.push_back(&page);
      } else if (page->place.on_host) {
        on_host.push_back(page.get());
      } else {
        use(*page);
      }
    }
  }
  // Fetching a page from the host may evict idle pages. So do it only now, when the shared pages that are already on
  // the card are marked as in use.
  for (Page* page : on_host) use(*page);
  for (PageRef* page : last_pages) *page = make_writable(std::move(*page));
  pages.state.pages.resize(layout_.state().blocks);
  for (PageRef& page : pages.state.pages) page = page ? make_writable(std::move(page)) : new_page();
  return pages;
}

void PageCache::unshare_state(SequencePages& pages) {
  for (PageRef& page : pages.state.pages) {
    pool_.remove_user(*page);
    page = make_writable(std::move(page));
  }
}

void PageCache::fill(SequencePages& pages) {
  // The existing pages are marked as in use first, so that allocating the others cannot evict them.
  pages.for_each_page([&](const PageRef& page) {
    if (page) use(*page);
  });
  pages.for_each_page([&](PageRef& page) {
    if (!page) page = new_page();
  });
}

int PageCache::missing_blocks(const SequencePages& pages, int length) const {
  int missing = 0;
  for (size_t index = 0; index < pages.groups.size(); ++index)
    missing += std::max(0, ceil_div(length, layout_.groups()[index].page_tokens) - pages.groups[index].end_page());
  return missing;
}

void PageCache::grow(SequencePages& pages, int length) {
  for (size_t index = 0; index < pages.groups.size(); ++index) {
    SequencePages::Run& run = pages.groups[index];
    while (run.end_page() * layout_.groups()[index].page_tokens < length) run.pages.push_back(new_page());
  }
}

bool PageCache::grow_with_scratch(SequencePages& pages, std::span<const int> lasting) {
  const auto for_new_pages = [&](const auto& visit) {
    for (size_t index = 0; index < pages.groups.size(); ++index) {
      const CacheGroup& group = layout_.groups()[index];
      SequencePages::Run& run = pages.groups[index];
      for (int page = run.end_page(); page * group.page_tokens < lasting.back(); ++page)
        visit(run, outlives_chunk(group, page, lasting));
    }
  };
  int blocks = 0;
  for_new_pages([&](const SequencePages::Run&, bool lasts) { blocks += lasts ? 1 : 0; });
  if (!pool_.scratch_is_free() || blocks > pool_.free_blocks() + pool_.idle_blocks()) return false;
  for_new_pages([&](SequencePages::Run& run, bool lasts) { run.pages.push_back(lasts ? new_page() : nullptr); });
  return true;
}

void PageCache::slide(SequencePages& pages, int position) {
  for (size_t index = 0; index < pages.groups.size(); ++index) {
    SequencePages::Run& run = pages.groups[index];
    for (; run.first_page < layout_.groups()[index].first_page(position) && !run.pages.empty(); ++run.first_page) {
      if (run.pages.front()) pool_.remove_user(*run.pages.front());
      run.pages.pop_front();
    }
  }
}

void PageCache::release(SequencePages& pages) {
  pages.for_each_page([&](const PageRef& page) {
    if (page) pool_.remove_user(*page);
  });
  pages = {};
}

// Frees memory on the card by the first of these that is possible: dropping a cached recurrent state that is not worth
// moving to the host, moving one page to the host, or evicting all or part of a cached prefix. Returns false if running
// sequences use every page on the card.
bool PageCache::evict() {
  return pool_.idle_blocks() > 0 && (prefixes_.evict_cheap_state() || pool_.spill() || prefixes_.evict_some());
}

void PageCache::make_room() {
  while (pool_.free_blocks() == 0) {
    if (!evict()) return;
  }
}

PageRef PageCache::new_page() {
  make_room();
  return pool_.create();
}

void PageCache::use(Page& page) {
  if (page.place.on_host) make_room();
  pool_.add_user(page);
}

// Copy-on-write: returns `page` itself if nothing else refers to it, and otherwise a copy. If the card is full, evicts
// until a block is free for the copy, or until the evictions have removed the page's other references.
PageRef PageCache::make_writable(PageRef page) {
  while (page.use_count() > 1 && pool_.free_blocks() == 0) {
    if (!evict()) break;
  }
  if (page.use_count() > 1) return pool_.copy(*page);
  use(*page);
  page->file = {};
  ++page->version;
  return page;
}

}  // namespace ampflash
