#include "cache/sequence_pages.h"

#include <algorithm>

#include "core/numbers.h"

namespace ampflash {

bool SequencePages::reach_back_to(const CacheLayout& layout, int position) const {
  return state.length <= position &&
         std::ranges::equal(groups, layout.groups(), [&](const Run& run, const CacheGroup& group) {
           return run.first_page <= group.first_page(position);
         });
}

bool SequencePages::reach_as_far_back_as(const SequencePages& other) const {
  return state.length <= other.state.length &&
         std::ranges::equal(groups, other.groups, std::less_equal{}, &Run::first_page, &Run::first_page);
}

SequencePages SequencePages::part(const CacheLayout& layout, int first, int end) const {
  SequencePages part{.state = state};
  for (size_t index = 0; index < groups.size(); ++index) {
    const CacheGroup& group = layout.groups()[index];
    const Run& whole = groups[index];
    Run& run = part.groups.emplace_back(Run{ceil_div(end, group.page_tokens)});
    for (; run.first_page > std::max(whole.first_page, group.first_page(first)); --run.first_page) {
      const PageRef& page = whole.pages[run.first_page - 1 - whole.first_page];
      if (!page) break;
      run.pages.push_front(page);
    }
  }
  return part;
}

}  // namespace ampflash
