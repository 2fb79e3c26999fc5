// Instructions that move data between lanes.
#include "../decoders.h"

namespace rdna {
namespace {

constexpr int kRowLanes = 16;

template <class SourceOf>
Shuffle shuffle_of(SourceOf source_of) {
  Shuffle from;
  for (int lane = 0; lane < kLanes; ++lane) from[lane] = source_of(lane);
  return from;
}

// Only the patterns that stay inside their row, so that `bound_ctrl` has nothing to decide.
std::optional<Shuffle> take_dpp_pattern(Statement& statement) {
  if (const auto mask = statement.take_number("row_xmask")) {
    return shuffle_of([&](int lane) { return lane ^ *mask; });
  }
  if (const auto shared = statement.take_number("row_share")) {
    return shuffle_of([&](int lane) { return (lane & kRowLanes) | *shared; });
  }
  if (const auto by = statement.take_number("row_ror")) {
    return shuffle_of([&](int lane) { return (lane & kRowLanes) | ((lane - *by) & 15); });
  }
  if (const auto picks = statement.take_list("quad_perm"); !picks.empty()) {
    return shuffle_of([&](int lane) { return lane / 4 * 4 + picks.at(lane % 4); });
  }
  return {};
}

Step decode_permlane(Statement& statement, int row_flip) {
  const std::vector<int> fetches_inactive = statement.take_list("op_sel", {0, 0});
  return [x = statement.operands, row_flip, all = fetches_inactive.at(0)](Wave& wave) {
    const Value low = wave.scalar(x[2]), high = wave.scalar(x[3]);
    require(!low.poison && !high.poison, "poison reaches an address");
    const uint64_t picks = uint32_t(low.bits) | high.bits << 32;
    const Shuffle from = shuffle_of([&](int lane) {
      return ((lane & kRowLanes) ^ row_flip) | (picks >> 4 * (lane % kRowLanes) & 15);
    });
    const auto result = shuffled(wave.vector(x[1].index), from, all ? kAllLanes : wave.exec());
    copy_lanes(wave.vector(x[0].index), result, wave.exec());
  };
}

Step decode_bpermute(Statement& statement) {
  return
      [x = statement.operands, offset = statement.take_number("offset").value_or(0)](Wave& wave) {
        const VectorRegister& address = wave.vector(x[1].index);
        require(!(address.poisoned & wave.exec()), "poison reaches an address");
        const Shuffle from =
            shuffle_of([&](int lane) { return (address.bits[lane] + offset) / 4 % kLanes; });
        const auto result = shuffled(wave.vector(x[2].index), from, wave.exec());
        const Ticket ticket = wave.counters.issue(kLdsAccesses);
        copy_lanes(wave.vector_to_load(x[0].index, ticket), result, wave.exec());
      };
}

// Adds to each lane's second source the bits of its first that stand for lower lanes. Those of
// `v_mbcnt_hi` stand for lanes 32 and up, so none counts.
Step decode_masked_count(const std::vector<Operand>& x, uint32_t counted) {
  return [x, counted](Wave& wave) {
    for_lanes(wave.exec(), [&](int lane) {
      const auto read = [&](const Operand& source) {
        return source.kind == Operand::kVector ? wave.vector(source.index).at(lane)
                                               : wave.scalar(source);
      };
      const Value mask = read(x[1]), start = read(x[2]);
      const uint32_t below = counted & ((1u << lane) - 1);
      const Value count = {start.bits + std::popcount(mask.bits & below)};
      wave.vector(x[0].index).set(lane, mask.poison & below || start.poison ? kUndefined : count);
    });
  };
}

int lane_named_by(const Wave& wave, const Operand& operand) {
  require(!wave.scalar(operand).poison, "poison reaches an address");
  return wave.scalar(operand).bits % kLanes;
}

}  // namespace

std::optional<Shuffle> take_dpp(Statement& statement) {
  const std::optional<Shuffle> pattern = take_dpp_pattern(statement);
  if (!pattern) return {};
  statement.take_flag("bound_ctrl");
  for (const char* mask : {"row_mask", "bank_mask"}) {
    if (statement.modifiers[mask] == "0xf") statement.take_flag(mask);
  }
  return pattern;
}

Step decode_cross_lane(Statement& statement) {
  const std::string& opcode = statement.opcode;
  const std::vector<Operand>& x = statement.operands;
  if (opcode == "v_permlane16_b32") return decode_permlane(statement, 0);
  if (opcode == "v_permlanex16_b32") return decode_permlane(statement, kRowLanes);
  if (opcode == "ds_bpermute_b32") return decode_bpermute(statement);
  if (opcode == "v_mbcnt_lo_u32_b32") return decode_masked_count(x, kAllLanes);
  if (opcode == "v_mbcnt_hi_u32_b32") return decode_masked_count(x, 0);
  if (opcode == "v_readfirstlane_b32") {
    return [x](Wave& wave) {
      wave.set_scalar(x[0], wave.vector(x[1].index).at(std::countr_zero(wave.exec()) % kLanes));
    };
  }
  if (opcode == "v_readlane_b32") {
    return [x](Wave& wave) {
      wave.set_scalar(x[0], wave.vector(x[1].index).at(lane_named_by(wave, x[2])));
    };
  }
  if (opcode == "v_writelane_b32" && x.at(1).kind != Operand::kReal) {
    return [x](Wave& wave) {
      wave.vector(x[0].index).set(lane_named_by(wave, x[2]), wave.scalar(x[1]));
    };
  }
  return {};
}

}  // namespace rdna
