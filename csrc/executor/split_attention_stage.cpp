#include "executor/split_attention_stage.h"

#include <algorithm>
#include <cstring>

namespace headrace {
namespace {

constexpr size_t kRoundBytes = 8 << 20;  // of keys and values
constexpr int kTasksPerThread = 4;

// Some consecutive queries' part of a partial result. kernels.h gives the layout of a whole one.
struct Results {
  float *maxima, *sums, *outputs;
  int stride;

  // With room for `capacity` queries.
  Results(float* data, int capacity, int head_dim, int first) : stride(round_up(head_dim, kLanes)) {
    maxima = data + first;
    sums = maxima + capacity;
    outputs = data + 2 * capacity + size_t(first) * stride;
  }

  void copy_to(const Results& to, int count) const {
    std::copy_n(maxima, count, to.maxima);
    std::copy_n(sums, count, to.sums);
    std::copy_n(outputs, size_t(count) * stride, to.outputs);
  }
};

}  // namespace

SplitAttentionStage::SplitAttentionStage(KeyCache cache, Visibility visibility, Scoring scoring, Queries queries,
                                         const Buffer* pools, const Buffer& out, Scratch& partials, Deal heads,
                                         Memory& memory)
    : AttentionStage(cache, visibility, std::move(scoring), queries, pools, out, partials),
      heads_(std::move(heads)),
      exchange_(*heads_.exchange),
      memory_(memory),
      head_bytes_(layout_of(cache.head).end),
      num_queries_(visibility.chunk_length ? 3 : 1),
      max_sources_(static_cast<int>(std::max<size_t>(1, kRoundBytes / span_bytes()))) {
  require(cache.num_kv_heads == 1 && heads_.count() == group_, "one KV head, and this rank's run of its query heads");
  checked_range(heads_.total(), 1, kMaxGroup, "groups of query heads");
  round_.parcels.resize(exchange_.size);
  round_.results.resize(exchange_.size);
}

// Members may have different counts of threads, and so cut a long chunk into different tiles. Nothing that they
// exchange depends on those.
void SplitAttentionStage::run(const Step& step) {
  cut_tiles(step);
  prepare_tiles();
  share_queries(step);
  begin_round();
  for (int first = 0, end; first < static_cast<int>(tiles_.size()); first = end) {
    end = end_of_chunk(first);
    int span = kMaxSize, end_span = 0;
    for (const Tile& tile : std::span(tiles_).subspan(first, end - first)) {
      span = std::min(span, segments_[tile.first_segment].span);
      end_span = std::max(end_span, segments_[tile.first_segment + tile.num_segments - 1].span + 1);
    }
    while (span < end_span) {
      const int first_source = static_cast<int>(round_.sources.size());
      const int count = std::min(end_span - span, max_sources_ - first_source);
      for (int i = 0; i < count; ++i) add_source(step, first, span + i);
      for (int tile = first; tile < end; ++tile) add_visits(tile, span, span + count, first_source);
      span += count;
      if (first_source + count == max_sources_) run_round(step);
    }
  }
  run_round(step);
}

int SplitAttentionStage::end_of_chunk(int first_tile) const {
  const auto is_alike = [&](const Tile& tile) { return tile.chunk == tiles_[first_tile].chunk; };
  return static_cast<int>(std::find_if_not(tiles_.begin() + first_tile, tiles_.end(), is_alike) - tiles_.begin());
}

// A chunk's queries are shared if its results for a span are smaller than the span's keys and values.
void SplitAttentionStage::prepare_tiles() {
  const size_t token_bytes = sizeof(float) * heads_.total() * (2 + cache_.head.head_dim);
  states_.clear();
  shared_rows_.clear();
  size_t num_floats = 0;
  for (int first = 0, end; first < static_cast<int>(tiles_.size()); first = end) {
    end = end_of_chunk(first);
    const int num_tokens = tiles_[end - 1].first_row + tiles_[end - 1].num_tokens - tiles_[first].first_row;
    const bool is_shared = num_tokens <= kMaxSplitTokens && num_tokens * token_bytes <= span_bytes();
    for (const Tile& tile : std::span(tiles_).subspan(first, end - first)) {
      states_.push_back({num_floats, is_shared ? static_cast<int>(shared_rows_.size()) : -1, 0});
      num_floats += partial_size(tile);
      for (int token = 0; is_shared && token < tile.num_tokens; ++token) shared_rows_.push_back(tile.first_row + token);
    }
  }
  memory_.totals.reserve(num_floats);
}

// As [query][shared row][head of any member][dim], already scaled.
float* SplitAttentionStage::shared_query(int query, int shared_row) const {
  return memory_.queries.data() + (query * shared_rows_.size() + shared_row) * heads_.total() * cache_.head.head_dim;
}

void SplitAttentionStage::share_queries(const Step& step) {
  const int head_dim = cache_.head.head_dim, num_rows = static_cast<int>(shared_rows_.size());
  const auto width_of = [&](int member) {
    return size_t(heads_.bounds[member + 1] - heads_.bounds[member]) * head_dim;
  };
  memory_.queries.reserve(size_t(num_queries_) * num_rows * heads_.total() * head_dim);
  exchange_.all_gather(
      step.runtime.pool,
      [&](int member) { return Exchange::Share{num_queries_ * num_rows, width_of(member) * sizeof(float)}; },
      [&](int item, uint8_t* slot) {
        const float* row = queries_[item / num_rows]->floats(shared_rows_[item % num_rows]);
        step.runtime.kernels.scale(row, scoring_.scale, out_.width, reinterpret_cast<float*>(slot));
      },
      [&](int member, int item, const uint8_t* slot) {
        float* row = shared_query(item / num_rows, item % num_rows);
        std::memcpy(row + size_t(heads_.bounds[member]) * head_dim, slot, width_of(member) * sizeof(float));
      });
}

void SplitAttentionStage::begin_round() {
  round_.sources.clear();
  round_.visits.clear();
  round_.tasks.clear();
  round_.own_visits.clear();
  for (auto& parcels : round_.parcels) parcels.clear();
  for (auto& results : round_.results) results.clear();
  round_.num_copied_bytes = round_.num_sent_floats = round_.num_received_floats = 0;
  memory_.blocks.reserve(max_sources_ * span_bytes() / sizeof(float));
}

void SplitAttentionStage::add_source(const Step& step, int tile, int span) {
  const Chunk& chunk = *tiles_[tile].chunk;
  const int num_blocks = ceil_div(chunk.start + static_cast<int>(chunk.token_ids.size()), kBlockTokens);
  const int first = span * kSpanBlocks;
  const auto ids =
      std::span(chunk.block_tables[cache_.table]).subspan(first, std::min(kSpanBlocks, num_blocks - first));
  const BlockPlaces places(&exchange_);
  const auto held = std::ranges::find_if(ids, [](int id) { return id != kNoBlock; });
  require(held != ids.end(), "a cache block in each span that a token sees");
  const int holder = places.holder(*held);
  const bool stays = states_[tile].shared_row >= 0 &&
                     std::ranges::all_of(ids, [&](int id) { return id == kNoBlock || places.holder(id) == holder; });
  Source& source = round_.sources.emplace_back(Source{stays ? holder : kNobody, {}});
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == kNoBlock) continue;
    uint8_t* copy = nullptr;
    if (places.is_own(ids[i])) {
      source.blocks[i] = step.caches[cache_.table].at(places.place(ids[i]), cache_.offset);
    } else if (!stays) {
      source.blocks[i] = copy = reinterpret_cast<uint8_t*>(memory_.blocks.data()) + round_.num_copied_bytes;
      round_.num_copied_bytes += head_bytes_;
    }
    if (!stays) round_.parcels[places.holder(ids[i])].push_back({ids[i], copy});
  }
}

// A tile's segments are in the order of their spans.
void SplitAttentionStage::add_visits(int index, int first_span, int end_span, int first_source) {
  const Tile& tile = tiles_[index];
  const int first_visit = static_cast<int>(round_.visits.size());
  for (int& next = states_[index].num_visited; next < tile.num_segments; ++next) {
    const int span = segments_[tile.first_segment + next].span, visit = static_cast<int>(round_.visits.size());
    if (span >= end_span) break;
    const int source = first_source + span - first_span, holder = round_.sources[source].holder;
    round_.visits.push_back({index, next, source, round_.num_sent_floats, round_.num_received_floats});
    if (holder == kNobody) continue;
    for (int token = 0; token < tile.num_tokens; ++token) round_.results[holder].push_back({visit, token});
    round_.num_received_floats += partial_size(tile);
    if (holder != exchange_.index) continue;
    round_.own_visits.push_back(visit);
    round_.num_sent_floats += partial_floats(tile.num_tokens * heads_.total(), cache_.head.head_dim);
  }
  const int end_visit = static_cast<int>(round_.visits.size());
  if (first_visit < end_visit) round_.tasks.push_back({index, first_visit, end_visit});
}

void SplitAttentionStage::run_round(const Step& step) {
  if (round_.sources.empty()) return;
  memory_.sent.reserve(round_.num_sent_floats);
  memory_.received.reserve(round_.num_received_floats);
  attend_for_all(step);
  exchange_results(step);
  exchange_blocks(step);
  step.runtime.pool.run(static_cast<int>(round_.tasks.size()),
                        [&](int task, int thread) { merge(step, round_.tasks[task], thread); });
  begin_round();
}

void SplitAttentionStage::attend_for_all(const Step& step) {
  const std::vector<int>& own = round_.own_visits;
  const int num_tasks = std::min(static_cast<int>(own.size()), kTasksPerThread * step.runtime.pool.num_threads());
  step.runtime.pool.run(num_tasks, [&](int task, int thread) {
    for (size_t i = own.size() * task / num_tasks, end = own.size() * (task + 1) / num_tasks; i < end; ++i) {
      const Visit& visit = round_.visits[own[i]];
      const Tile& tile = tiles_[visit.tile];
      const Segment& segment = segments_[tile.first_segment + visit.segment];
      const float* queries = shared_query(segment.query, states_[visit.tile].shared_row);
      Span span{cache_.head, queries, tile.num_tokens, heads_.total(), segment.keys, {}, {}, scoring_.cap};
      std::ranges::copy(round_.sources[visit.source].blocks, span.blocks);
      if (i + 1 < end) std::ranges::copy(round_.sources[round_.visits[own[i + 1]].source].blocks, span.upcoming);
      uint16_t masks[kTileTokens * kSpanBlocks];
      if (is_masked(tile)) keep_chosen_keys(tile, segment.span, span, masks);
      const size_t num_floats = span_scratch_floats(tile.num_tokens * heads_.total(), cache_.head.head_dim);
      step.runtime.kernels.attend_span(span, memory_.sent.data() + visit.sent,
                                       step.runtime.scratch(thread, num_floats));
    }
  });
}

// An item is one token's results for one segment and all the heads. It has no room to spare for further queries.
void SplitAttentionStage::exchange_results(const Step& step) {
  const int head_dim = cache_.head.head_dim, num_heads = heads_.total();
  const size_t item_bytes = sizeof(float) * num_heads * (2 + round_up(head_dim, kLanes));
  const auto of_token = [&](float* partial, const Result& result, int group) {
    const int num_queries = tiles_[round_.visits[result.visit].tile].num_tokens * group;
    return Results(partial, round_up(num_queries, kLanes), head_dim, result.token * group);
  };
  exchange_.all_gather(
      step.runtime.pool,
      [&](int member) { return Exchange::Share{static_cast<int>(round_.results[member].size()), item_bytes}; },
      [&](int item, uint8_t* slot) {
        const Result& result = round_.results[exchange_.index][item];
        of_token(memory_.sent.data() + round_.visits[result.visit].sent, result, num_heads)
            .copy_to({reinterpret_cast<float*>(slot), num_heads, head_dim, 0}, num_heads);
      },
      [&](int member, int item, const uint8_t* slot) {
        const Result& result = round_.results[member][item];
        Results(reinterpret_cast<float*>(const_cast<uint8_t*>(slot)), num_heads, head_dim, heads_.first())
            .copy_to(of_token(memory_.received.data() + round_.visits[result.visit].received, result, group_), group_);
      });
}

void SplitAttentionStage::exchange_blocks(const Step& step) {
  const BlockPlaces places(&exchange_);
  exchange_.all_gather(
      step.runtime.pool,
      [&](int member) { return Exchange::Share{static_cast<int>(round_.parcels[member].size()), head_bytes_}; },
      [&](int item, uint8_t* slot) {
        const int place = places.place(round_.parcels[exchange_.index][item].block_id);
        std::memcpy(slot, step.caches[cache_.table].at(place, cache_.offset), head_bytes_);
      },
      [&](int member, int item, const uint8_t* slot) {
        if (uint8_t* copy = round_.parcels[member][item].copy) std::memcpy(copy, slot, head_bytes_);
      });
}

void SplitAttentionStage::merge(const Step& step, const Task& task, int thread) const {
  const Kernels& kernels = step.runtime.kernels;
  const Tile& tile = tiles_[task.tile];
  const int head_dim = cache_.head.head_dim, num_queries = tile.num_tokens * group_;
  const size_t size = partial_size(tile);
  float* total = memory_.totals.data() + states_[task.tile].total;
  float* latest = step.runtime.scratch(thread, 2 * size + span_scratch_floats(num_queries, head_dim));
  float *queries = latest + size, *scratch = queries + size;
  for (int index = task.begin, gathered = -1; index < task.end; ++index) {
    const Visit& visit = round_.visits[index];
    const Source& source = round_.sources[visit.source];
    const float* partial = latest;
    if (source.holder != kNobody) {
      partial = memory_.received.data() + visit.received;
    } else {
      const Segment& segment = segments_[tile.first_segment + visit.segment];
      for (int token = 0; token < tile.num_tokens && gathered != segment.query; ++token) {
        const float* row = queries_[segment.query]->floats(tile.first_row + token);
        kernels.scale(row, scoring_.scale, out_.width, queries + token * out_.width);
      }
      gathered = segment.query;
      Span span{cache_.head, queries, tile.num_tokens, group_, segment.keys, {}, {}, scoring_.cap};
      std::ranges::copy(source.blocks, span.blocks);
      if (index + 1 < task.end)
        std::ranges::copy(round_.sources[round_.visits[index + 1].source].blocks, span.upcoming);
      uint16_t masks[kTileTokens * kSpanBlocks];
      if (is_masked(tile)) keep_chosen_keys(tile, segment.span, span, masks);
      if (span.masks && span.keys.end == 0 && visit.segment) continue;
      kernels.attend_span(span, latest, scratch);
    }
    if (visit.segment) {
      kernels.merge_partials(total, partial, num_queries, head_dim);
    } else {
      std::copy_n(partial, size, total);
    }
  }
  if (states_[task.tile].num_visited == tile.num_segments) finish(kernels, tile, total);
}

}  // namespace headrace
