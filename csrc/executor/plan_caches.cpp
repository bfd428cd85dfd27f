// The ops of a plan that keep something of a sequence, in a cache group's blocks or in its recurrent state.
#include <algorithm>

#include "executor/plan.h"

namespace headrace {

Plan::CacheGroup& Plan::cache_group(int table) {
  checked_range(table, 0, kMaxCacheGroups - 1, "block tables");
  cache_groups_.resize(std::max<size_t>(cache_groups_.size(), table + 1));
  return cache_groups_[table];
}

void Plan::deal_blocks(int table, std::shared_ptr<Exchange> holders) {
  require(!is_finished_ && holders && cache_group(table).planes.empty(), "ranks to hold a group that has no cache yet");
  cache_group(table).holders = std::move(holders);
}

size_t Plan::add_plane(int table, int num_heads, size_t head_bytes) {
  CacheGroup& group = cache_group(table);
  const size_t offset = group.block_bytes, head_words = head_bytes / sizeof(uint32_t);
  group.planes.push_back({offset / sizeof(uint32_t), size_t(num_heads), head_words, head_words, 1});
  group.block_bytes += num_heads * head_bytes;
  return offset;
}

int Plan::key_cache(int num_kv_heads, int head_dim, CacheFormat key_format, CacheFormat value_format, int table) {
  require(!is_finished_ && checked_size(num_kv_heads) <= kMaxSize / checked_size(head_dim),
          "keys that fit a buffer, before the output");
  for (const Number number : {key_format.number, value_format.number}) {
    require(number != Number::bfloat16 && bit_width(number) >= 8, "a float32, float16, float8 or int8 cache");
  }
  const HeadShape head{key_format, value_format, head_dim};
  key_caches_.push_back({head, num_kv_heads, table, add_plane(table, num_kv_heads, layout_of(head).end)});
  return static_cast<int>(key_caches_.size()) - 1;
}

const KeyCache& Plan::key_cache_at(int id) const {
  return key_caches_[checked_range(id, 0, static_cast<int>(key_caches_.size()) - 1, "caches of keys")];
}

void Plan::store(int k, int v, int cache_id) {
  const KeyCache cache = key_cache_at(cache_id);
  const int head_dim = cache.head.head_dim;
  const Buffer &keys = floats(k, cache.num_kv_heads * head_dim), &values = floats(v, keys.width);
  require(!in_tail_, "keys stored in the body");
  if (context_) last_.rows = begin(std::make_unique<RowStage>(true));
  const auto block_of = [table = cache.table](const Row& row) {
    return row.chunk->block_tables[table][row.position() / kBlockTokens];
  };
  const auto store_heads = [=, &keys, &values](const Step& step, int row, Part part, int place) {
    const int position = step.rows[row].position();
    for (int head = part.begin(cache.num_kv_heads); head < part.end(cache.num_kv_heads); ++head) {
      step.runtime.kernels.store_key_value(
          cache.head, keys.floats(row) + head * head_dim, values.floats(row) + head * head_dim,
          step.caches[cache.table].at(place, cache.head_offset(head)), position % kBlockTokens);
    }
  };
  if (const CacheGroup& group = cache_groups_[cache.table]; group.holders) {
    return append([=, places = group.places()](const Step& step, int row) {
      const int block_id = block_of(step.rows[row]);
      if (places.is_own(block_id)) store_heads(step, row, {}, places.place(block_id));
    });
  }
  append({[=](const Step& step, int row, Part part) { store_heads(step, row, part, block_of(step.rows[row])); },
          keys.width, head_dim, nullptr, nullptr});
}

void Plan::attention(const std::vector<int>& query_ids, std::optional<int> pools, int cache_id, Visibility visibility,
                     Scoring scoring, int out, const Bounds& head_bounds) {
  const KeyCache cache = key_cache_at(cache_id);
  const Buffer& to = floats(out);
  require(!in_tail_ && std::ranges::count(query_ids, out) == 0 && pools != out,
          "attention in the body, apart from its inputs");
  require(query_ids.size() == (visibility.chunk_length ? 3 : 1), "three queries under dual chunks, and otherwise one");
  AttentionStage::Queries queries{};
  for (size_t i = 0; i < query_ids.size(); ++i) queries[i] = &floats(query_ids[i], to.width);
  CacheGroup& group = cache_groups_[cache.table];
  require(group.holders || head_bounds.empty(), "dealt heads only with dealt blocks");
  const Buffer* chosen = pools ? &floats(*pools) : nullptr;
  group.reach = std::max(group.reach, visibility.causal && visibility.window > 0 ? visibility.window : kMaxSize + 1);
  if (group.holders) {
    begin(std::make_unique<SplitAttentionStage>(cache, visibility, std::move(scoring), queries, chosen, to, partials_,
                                                Deal(group.holders, head_bounds), split_memory_));
    return;
  }
  const LastStage before = last_;
  AttentionStage& stage =
      *begin(std::make_unique<AttentionStage>(cache, visibility, std::move(scoring), queries, chosen, to, partials_));
  if (before.before_rows && FusedAttention::suits(*before.before_rows, *before.rows, stage))
    fused_.try_emplace(before.before_rows, *before.before_rows, *before.rows, stage);
}

void Plan::indexer(int q, int k, int pool_length, int table, int out) {
  const Buffer& keys = floats(k);
  require(!in_tail_ && kBlockTokens % checked_size(pool_length) == 0, "pools that divide a block, in the body",
          pool_length);
  Exchange* holders = cache_group(table).holders.get();
  PoolCache cache{keys.width, pool_length, table, 0, BlockPlaces(holders)};
  cache.offset = add_plane(table, 1, cache.block_floats() * sizeof(float));
  cache_groups_[table].reach = kMaxSize + 1;
  if (context_) last_.rows = begin(std::make_unique<RowStage>(true));
  append([cache, &keys](const Step& step, int row) { cache.store(step, step.rows[row], keys.floats(row)); });
  begin(std::make_unique<IndexerStage>(cache, holders, floats(q), floats(out), partials_));
}

template <class Kind>
void Plan::begin_recurrent(std::unique_ptr<Kind> stage) {
  require(!in_tail_, "a recurrent op in the body");
  state_planes_.push_back(stage->plane());
  state_floats_ += stage->state_floats();
  begin(std::move(stage));
}

void Plan::convolve(int x, std::vector<float> weights, int out) {
  begin_recurrent(
      std::make_unique<ConvolutionStage>(floats(x), std::move(weights), floats(out, floats(x).width), state_floats_));
}

void Plan::recurrence(int q, int k, int v, int decay_gates, std::optional<int> write_gates, int key_dim,
                      RecurrenceStage::Weights weights, int out) {
  require(out != q && out != k, "a recurrence apart from its inputs");
  const RecurrenceStage::Inputs inputs{floats(q), floats(k, floats(q).width), floats(v), floats(decay_gates),
                                       write_gates ? &floats(*write_gates, floats(decay_gates).width) : nullptr};
  begin_recurrent(std::make_unique<RecurrenceStage>(inputs, key_dim, std::move(weights), floats(out, floats(v).width),
                                                    state_floats_));
}

}  // namespace headrace
