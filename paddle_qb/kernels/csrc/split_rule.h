// The split of one micro-batch, for the CPU and for CUDA. split_rule.py gives the reasons, and
// takes the same steps in the same order.
//
// A Team's `each(n, work)` calls `work` for 0 to n - 1, in any order or at once, and returns when
// all calls have. The search for paths is serial, so one member of the team does it.
#pragma once
#include "qb_split.h"
#include "rules.h"

#ifdef __CUDACC__
#define QB_SPLIT __host__ __device__ __forceinline__
#define QB_SPLIT_TEAM __device__ __forceinline__
#else
#define QB_SPLIT inline
#define QB_SPLIT_TEAM inline
#endif

namespace qb {

constexpr int64_t kEndless = int64_t{1} << 62;

QB_RULE int64_t fewer(int64_t a, int64_t b) { return a < b ? a : b; }
QB_RULE int64_t mean_rounded_up(int64_t sum, int count) { return (sum + count - 1) / count; }

struct Arc {
  int32_t number, to;
};

// A QbNetwork's words by name.
struct Network : QbNetwork {
  QB_SPLIT Network(const QbNetwork& sizes, const int32_t* at) : QbNetwork(sizes) {
    targets = at;
    alone = targets + experts;
    expert_of = alone + experts;
    first_branch = expert_of + copied;
    first_holder = first_branch + copied + 1;
    slot_of = first_holder + branches + 1;
    first_arc = slot_of + holders;
    arc_at = reinterpret_cast<const Arc*>(first_arc + vertices(sizes) + 1);
  }

  static QB_SPLIT int vertices(const QbNetwork& n) { return n.ranks + n.branches + n.copied; }
  static QB_SPLIT int size(const QbNetwork& n) {
    return 2 * (n.experts + n.copied + n.arcs) + n.branches + n.holders + vertices(n) + 3;
  }

  QB_SPLIT int rank_of(int holder) const { return slot_of[holder] / width; }
  QB_SPLIT int node_start(int rank) const { return rank - rank % node_size; }
  // An expert's holders end where the next one's begin.
  QB_SPLIT int holders_begin(int index) const { return first_holder[first_branch[index]]; }

  const int32_t *targets, *alone, *expert_of, *first_branch, *first_holder, *slot_of, *first_arc;
  const Arc* arc_at;
};

// The group's counts of one expert.
struct Column {
  QB_SPLIT int64_t of(int rank) const {
    const int32_t count = first[rank * experts];
    return count > 0 ? count : 0;
  }

  QB_SPLIT int64_t sum(int begin, int end) const {
    int64_t total = 0;
    for (int rank = begin; rank < end && rank < ranks; ++rank) total += of(rank);
    return total;
  }

  const int32_t* first;
  int experts, ranks;
};

// A rank's tokens in a line of several ranks' tokens, from whose front the holders fill up.
struct PlaceInLine {
  // How many of the next `tokens` are this rank's.
  QB_SPLIT int64_t serve(int64_t tokens) {
    const int64_t others = fewer(ahead, tokens), own = fewer(waiting, tokens - others);
    ahead -= others;
    waiting -= own;
    return own;
  }

  int64_t ahead, waiting;
};

class Flow {
 public:
  // The scratch that it needs, in int64.
  static QB_SPLIT int words(const QbNetwork& n) {
    return n.experts + n.ranks + 2 * (n.holders + n.branches) + 2 * Network::vertices(n) + 1;
  }

  QB_SPLIT Flow(const Network& network, int64_t* scratch) : net_(network) {
    edges_ = reinterpret_cast<Edge*>(scratch);
    loads_ = scratch + 2 * (net_.holders + net_.branches);
    totals_ = loads_ + net_.experts;
    peak_ = totals_ + net_.ranks;
    vertices_ = reinterpret_cast<Vertex*>(peak_ + 1);
    queue_ = reinterpret_cast<int32_t*>(vertices_ + Network::vertices(net_));
  }

  template <class Team>
  QB_SPLIT_TEAM int64_t least_peak(Team& team, const int64_t* loads) {
    start(team, loads, nullptr);
    team.each(1, [&](int) {
      int64_t sum = 0;
      for (int rank = 0; rank < net_.ranks; ++rank) sum += totals_[rank];
      *peak_ = level(mean_rounded_up(sum, net_.ranks));
    });
    return *peak_;
  }

  // Writes `quotas [holders]`: how many tokens `rank` sends to each.
  template <class Team>
  QB_SPLIT_TEAM void split(Team& team, const int32_t* counts, int rank, int64_t* quotas) {
    team.each(net_.experts, [&](int e) { loads_[e] = column(counts, e).sum(0, net_.ranks); });
    const int64_t peak = least_peak(team, loads_);
    start(team, loads_, counts);
    team.each(1, [&](int) { level(peak); });
    team.each(net_.copied, [&](int index) { share_out(index, counts, rank, quotas); });
  }

 private:
  // The first `near` tokens on an edge come from the rank, or node, that it leads to.
  struct Edge {
    int64_t flow, near;
  };
  // `arc` led here from `from`, which is kUnreached outside a search.
  struct Vertex {
    int32_t price, arc, from;
  };
  // `room` tokens can take an arc at `cost` each.
  struct Step {
    int32_t cost;
    int64_t room;
  };
  static constexpr int32_t kUnreached = -1, kNoWay = INT32_MAX;

  QB_SPLIT Column column(const int32_t* counts, int expert) const {
    return {counts + expert, net_.experts, net_.ranks};
  }

  // Without `counts`, no token is near, and all start at their owners.
  template <class Team>
  QB_SPLIT_TEAM void start(Team& team, const int64_t* loads, const int32_t* counts) {
    team.each(net_.copied, [&](int index) { start_expert(index, loads, counts); });
    team.each(Network::vertices(net_), [&](int vertex) {
      vertices_[vertex] = {0, 0, kUnreached};
      if (vertex < net_.ranks) totals_[vertex] = total_of(vertex, loads);
    });
  }

  QB_SPLIT void start_expert(int index, const int64_t* loads, const int32_t* counts) {
    const int expert = net_.expert_of[index];
    int64_t far = loads[expert];
    // Backwards, so that the first branch and each branch's first holder get what is left.
    for (int branch = net_.first_branch[index + 1]; branch-- > net_.first_branch[index];) {
      const int first = net_.first_holder[branch], node = net_.node_start(net_.rank_of(first));
      const int64_t on_node = counts ? column(counts, expert).sum(node, node + net_.node_size) : 0;
      int64_t left = branch == net_.first_branch[index] ? far : on_node;
      edges_[net_.holders + branch] = {left, on_node};
      far -= left;
      for (int holder = net_.first_holder[branch + 1]; holder-- > first;) {
        const int64_t on_rank = counts ? column(counts, expert).of(net_.rank_of(holder)) : 0;
        edges_[holder] = {holder == first ? left : on_rank, on_rank};
        left -= on_rank;
      }
    }
  }

  QB_SPLIT int64_t total_of(int rank, const int64_t* loads) const {
    const int own = net_.experts / net_.ranks;
    int64_t total = 0;
    for (int i = rank * own; i < (rank + 1) * own; ++i) {
      if (net_.alone[i] >= 0) total += loads[net_.alone[i]];
    }
    for (int i = net_.first_arc[rank]; i < net_.first_arc[rank + 1]; ++i) {
      total += edges_[net_.arc_at[i].number >> 1].flow;
    }
    return total;
  }

  // Brings every rank down to `peak`, which rises if it must. Returns it.
  QB_SPLIT int64_t level(int64_t peak) {
    for (int start = 0; start < net_.ranks; ++start) {
      while (totals_[start] > peak) {
        int reached;
        if (search(start, peak, &reached)) {
          send(start, queue_[reached - 1], peak);
        } else if (!raise_prices(reached)) {
          peak = mean_of_ranks(reached);
        }
        for (int i = 0; i < reached; ++i) vertices_[queue_[i]].from = kUnreached;
      }
    }
    return peak;
  }

  QB_SPLIT Step step(int arc) const {
    const Edge edge = edges_[arc >> 1];
    const int32_t worth = arc >> 1 < net_.holders ? net_.ranks + 1 : 1;
    if (arc & 1)
      return edge.flow > edge.near ? Step{0, edge.flow - edge.near} : Step{worth, edge.flow};
    return edge.flow < edge.near ? Step{-worth, edge.near - edge.flow} : Step{0, kEndless};
  }

  QB_SPLIT int32_t slack(int vertex, Arc arc) const {
    const Step next = step(arc.number);
    return next.room ? next.cost + vertices_[arc.to].price - vertices_[vertex].price : kNoWay;
  }

  // The queue then holds the `reached` vertices. If it found a rank below the peak, that is last.
  QB_SPLIT bool search(int start, int64_t peak, int* reached) {
    int size = 1;
    queue_[0] = vertices_[start].from = start;
    for (int next = 0; next < size; ++next) {
      const int vertex = queue_[next], end = net_.first_arc[vertex + 1];
      for (int i = net_.first_arc[vertex]; i < end; ++i) {
        const Arc arc = net_.arc_at[i];
        if (vertices_[arc.to].from != kUnreached || slack(vertex, arc) != 0) continue;
        vertices_[arc.to].arc = arc.number;
        vertices_[arc.to].from = vertex;
        queue_[size++] = arc.to;
        if (arc.to < net_.ranks && totals_[arc.to] < peak) {
          *reached = size;
          return true;
        }
      }
    }
    *reached = size;
    return false;
  }

  QB_SPLIT void send(int start, int end, int64_t peak) {
    int64_t tokens = fewer(totals_[start] - peak, peak - totals_[end]);
    for (int at = end; at != start; at = vertices_[at].from) {
      tokens = fewer(tokens, step(vertices_[at].arc).room);
    }
    for (int at = end; at != start; at = vertices_[at].from) {
      edges_[vertices_[at].arc >> 1].flow += vertices_[at].arc & 1 ? -tokens : tokens;
    }
    totals_[start] -= tokens;
    totals_[end] += tokens;
  }

  QB_SPLIT bool raise_prices(int reached) {
    int32_t least = kNoWay;
    for (int next = 0; next < reached; ++next) {
      const int vertex = queue_[next];
      for (int i = net_.first_arc[vertex]; i < net_.first_arc[vertex + 1]; ++i) {
        const Arc arc = net_.arc_at[i];
        if (vertices_[arc.to].from == kUnreached) least = fewer(least, slack(vertex, arc));
      }
    }
    if (least == kNoWay) return false;
    for (int i = 0; i < reached; ++i) vertices_[queue_[i]].price += least;
    return true;
  }

  QB_SPLIT int64_t mean_of_ranks(int reached) const {
    int64_t sum = 0;
    int ranks = 0;
    for (int i = 0; i < reached; ++i) {
      if (queue_[i] < net_.ranks) sum += totals_[queue_[i]], ++ranks;
    }
    return mean_rounded_up(sum, ranks);
  }

  // A holder fills up from its own rank, then its node, then all ranks. Its flow counts down.
  QB_SPLIT void share_out(int index, const int32_t* counts, int rank, int64_t* quotas) {
    const Column of_expert = column(counts, net_.expert_of[index]);
    const int own_node = net_.node_start(rank);
    PlaceInLine line{of_expert.sum(own_node, rank), of_expert.of(rank)};
    int64_t on_earlier_nodes = of_expert.sum(0, own_node);
    for (int branch = net_.first_branch[index]; branch < net_.first_branch[index + 1]; ++branch) {
      const int first = net_.first_holder[branch], end = net_.first_holder[branch + 1];
      const int node = net_.node_start(net_.rank_of(first));
      const int64_t on_node = edges_[net_.holders + branch].near;
      int64_t left = on_node;
      for (int holder = first; holder < end; ++holder) {
        const int64_t kept = fewer(edges_[holder].flow, edges_[holder].near);
        edges_[holder].flow -= kept;
        left -= kept;
        quotas[holder] = net_.rank_of(holder) == rank ? kept : 0;
        line.waiting -= quotas[holder];
        if (node == own_node && net_.rank_of(holder) < rank) line.ahead -= kept;
      }
      for (int holder = first; holder < end; ++holder) {
        const int64_t taken = fewer(edges_[holder].flow, left);
        edges_[holder].flow -= taken;
        left -= taken;
        if (node == own_node) quotas[holder] += line.serve(taken);
      }
      if (node < own_node) on_earlier_nodes -= on_node - left;
    }
    line.ahead += on_earlier_nodes;
    for (int holder = net_.holders_begin(index); holder < net_.holders_begin(index + 1); ++holder) {
      quotas[holder] += line.serve(edges_[holder].flow);
    }
    quotas[net_.holders_begin(index + 1) - 1] = kEndless;
  }

  const Network net_;
  Edge* edges_;
  int64_t *loads_, *totals_, *peak_;
  Vertex* vertices_;
  int32_t* queue_;
};

// The workspace holds the quotas, and then the Flow.
static inline int32_t split_workspace_words(const QbNetwork& n) {
  return n.holders + Flow::words(n);
}

static inline Error validate(const QbNetwork& n) {
  const bool fits = n.experts >= 1 && n.experts <= QB_MAX_EXPERTS && n.ranks >= 1 &&
                    n.ranks <= QB_MAX_RANKS && n.experts % n.ranks == 0 && n.width >= 1 &&
                    n.node_size >= 1 && n.copied >= 0 && n.holders - n.copied <= QB_MAX_COPIES;
  return !fits ? kBadSplit : n.words ? kOk : kBadPointers;
}

// `has_tensors`: those that this export needs besides the ids.
static inline Error validate(const QbSplitArgs& a, bool has_tensors) {
  if (const Error error = validate(a.network)) return error;
  if (a.choices < 0 || a.choices > INT32_MAX || a.rank < 0 || a.rank >= a.network.ranks) {
    return kBadSplit;
  }
  if (a.index_bytes != 4 && a.index_bytes != 8) return kBadDtype;
  return has_tensors && (a.ids || a.choices == 0) ? kOk : kBadPointers;
}

static inline Error validate_count(const QbSplitArgs& a) { return validate(a, a.own_counts); }

static inline Error validate_assign(const QbSplitArgs& a) {
  return validate(a, a.choices == 0 || (a.counts && a.slots && a.workspace));
}

}  // namespace qb
