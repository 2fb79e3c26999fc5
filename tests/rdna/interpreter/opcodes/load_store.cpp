// Loads, stores and atomics: scalar, global, flat, scratch and LDS.
#include "../decoders.h"

namespace rdna {
namespace {

enum class Space { kGlobal, kScratch, kLds };

// How the bytes of an access sit in registers.
struct Width {
  enum Place { kWhole, kLowHalf, kHighHalf };
  int bytes;
  bool is_signed = false;
  Place place = kWhole;
};

// By what follows `load_` or `store_`. LDS loads put their `d16` last, and the others first.
std::optional<Width> parse_width(std::string name) {
  static const std::map<std::string, Width> kWidths = {
      {"b8", {1}},        {"u8", {1}},  {"i8", {1, true}}, {"b16", {2}},  {"u16", {2}},
      {"i16", {2, true}}, {"b32", {4}}, {"b64", {8}},      {"b96", {12}}, {"b128", {16}}};
  Width::Place place = Width::kWhole;
  if (strip_prefix(name, "d16_hi_") || strip_suffix(name, "_d16_hi")) place = Width::kHighHalf;
  if (strip_prefix(name, "d16_") || strip_suffix(name, "_d16")) place = Width::kLowHalf;
  const auto known = kWidths.find(name);
  if (known == kWidths.end()) return {};
  return Width{known->second.bytes, known->second.is_signed, place};
}

// One run of bytes for each active lane. The `2addr` instructions of LDS make two of these.
struct Transfer {
  Space space;
  Access access;
  Width width;
  int first_register;
  Operand vector_address, scalar_address;
  int offset;
};

using Addresses = std::array<uint64_t, kLanes>;

Addresses addresses_of(Wave& wave, const Transfer& transfer) {
  const Value base = wave.scalar(transfer.scalar_address);
  uint32_t poisoned = base.poison ? kAllLanes : 0;
  Addresses addresses;
  addresses.fill(base.bits + transfer.offset);
  if (const Operand& operand = transfer.vector_address; operand.kind == Operand::kVector) {
    for (int i = 0; i < operand.count; ++i) {
      const VectorRegister& word = wave.vector(operand.index + i);
      for (int lane = 0; lane < kLanes; ++lane)
        addresses[lane] += uint64_t(word.bits[lane]) << 32 * i;
      poisoned |= word.poisoned;
    }
  }
  require(!(poisoned & wave.exec()), "poison reaches an address");
  return addresses;
}

template <int kBytes>
Bytes locate(Wave& wave, const Transfer& transfer, int lane, uint64_t address) {
  require(address % std::min(kBytes, 4) == 0, "misaligned access");
  switch (transfer.space) {
    case Space::kGlobal:
      wave.global.require_ordered(address, kBytes, wave.index);
      return wave.global.at(address, kBytes, transfer.access);
    case Space::kScratch:
      return wave.scratch[lane].at(address, kBytes);
    default:
      return wave.lds.at<kBytes>(address, transfer.access, wave.index);
  }
}

template <int kBytes>
Value read_word(Bytes from, int word) {
  uint32_t bits = 0, poison = 0;
  std::memcpy(&bits, from.data + 4 * word, std::min(kBytes, 4));
  if (from.poison) std::memcpy(&poison, from.poison + 4 * word, std::min(kBytes, 4));
  return {bits, poison};
}

template <int kBytes>
void load(Wave& wave, const Transfer& transfer, const Addresses& addresses, Ticket ticket) {
  constexpr int kWords = (kBytes + 3) / 4, kSpareBits = 64 - 8 * std::min(kBytes, 4);
  const Width width = transfer.width;
  VectorRegister* to[kWords];
  for (int i = 0; i < kWords; ++i)
    to[i] = &wave.vector_to_load(transfer.first_register + i, ticket);
  for_lanes(wave.exec(), [&](int lane) {
    const Bytes from = locate<kBytes>(wave, transfer, lane, addresses[lane]);
    for (int i = 0; i < kWords; ++i) {
      Value x = read_word<kBytes>(from, i);
      if constexpr (kBytes < 4) {
        const auto extended = [](uint64_t bits) {
          return uint64_t(int64_t(bits << kSpareBits) >> kSpareBits);
        };
        if (width.is_signed) x = {extended(x.bits), extended(x.poison)};
        if (width.place != Width::kWhole) {
          x = with_half(to[i]->at(lane), x, width.place == Width::kHighHalf);
        }
      }
      to[i]->set(lane, x);
    }
  });
}

template <int kBytes>
void store(Wave& wave, const Transfer& transfer, const Addresses& addresses, Ticket ticket) {
  constexpr int kWords = (kBytes + 3) / 4;
  const int shift = transfer.width.place == Width::kHighHalf ? 16 : 0;
  uint32_t bits[kLanes][kWords];
  uint8_t* written[kLanes];
  for_lanes(wave.exec(), [&](int lane) {
    uint32_t poison[kWords];
    for (int i = 0; i < kWords; ++i) {
      const Value x = wave.vector(transfer.first_register + i).at(lane);
      bits[lane][i] = x.bits >> shift, poison[i] = x.poison >> shift;
    }
    constexpr uint8_t kClean[kBytes] = {};
    require(transfer.space != Space::kGlobal || std::memcmp(poison, kClean, kBytes) == 0,
            "poison reaches global memory");
    const Bytes to = locate<kBytes>(wave, transfer, lane, addresses[lane]);
    std::memcpy(written[lane] = to.data, bits[lane], kBytes);
    if (to.poison) std::memcpy(to.poison, poison, kBytes);
    if (transfer.space == Space::kGlobal) wave.stores.push_back({ticket, addresses[lane], kBytes});
  });
  for_lanes(wave.exec(), [&](int lane) {
    require(std::memcmp(written[lane], bits[lane], kBytes) == 0,
            "race: two lanes store different values to one address");
  });
}

using Move = void (*)(Wave&, const Transfer&, const Addresses&, Ticket);

template <int... kBytes>
Move move_for(const Transfer& transfer) {
  const bool is_load = transfer.access == Access::kRead;
  const std::map<int, Move> moves = {{kBytes, is_load ? load<kBytes> : store<kBytes>}...};
  return moves.at(transfer.width.bytes);
}

Ticket issue(Wave& wave, const Transfer& transfer) {
  if (transfer.space == Space::kLds) {
    require(!wave.has_signalled, "LDS race: an access between a barrier's signal and its wait");
    return wave.counters.issue_shared(kLdsAccesses);
  }
  return wave.counters.issue(transfer.access == Access::kRead ? kLoads : kStores);
}

// Addresses come first, because a load may overwrite the register that holds them.
Step step_of(Transfer first, std::optional<Transfer> second = {}) {
  return [=, move = move_for<1, 2, 4, 8, 12, 16>(first)](Wave& wave) {
    const Addresses addresses = addresses_of(wave, first);
    const Ticket ticket = issue(wave, first);
    if (second) move(wave, *second, addresses_of(wave, *second), ticket);
    move(wave, first, addresses, ticket);
  };
}

void take_cache_policy(Statement& statement) {
  for (const char* name : {"glc", "slc", "dlc", "th", "scope"}) statement.take_flag(name);
}

template <int kBytes>  // of each register
Step decode_scalar_load(Statement& statement) {
  take_cache_policy(statement);
  return
      [x = statement.operands, offset = statement.take_number("offset").value_or(0)](Wave& wave) {
        const Value base = wave.scalar(x[1]), index = wave.scalar(x[2]);
        require(!base.poison && !index.poison, "poison reaches an address");
        const uint64_t address = base.bits + index.bits + offset;
        require(address % kBytes == 0, "misaligned access");
        wave.global.require_ordered(address, kBytes * x[0].count, wave.index);
        const Bytes from = wave.global.at(address, kBytes * x[0].count, Access::kRead);
        const Ticket ticket = wave.counters.issue(kScalarLoads);
        for (int i = 0; i < x[0].count; ++i)
          wave.set_scalar(x[0].index + i, read_word<kBytes>(from, i), ticket);
      };
}

// Lanes, waves and workgroups take turns, which is one of the orders that hardware may choose.
Step decode_atomic(Statement& statement, const std::string& name) {
  using Combine = uint32_t (*)(uint32_t, uint32_t);
  static const std::map<std::string, Combine> kAtomics = {
      {"add_u32", [](uint32_t old, uint32_t x) { return old + x; }},
      {"max_u32", [](uint32_t old, uint32_t x) { return old > x ? old : x; }},
      {"or_b32", [](uint32_t old, uint32_t x) { return old | x; }}};
  if (!kAtomics.contains(name)) return {};
  take_cache_policy(statement);
  const std::vector<Operand>& x = statement.operands;
  const bool returns = x.size() == 4;
  const int offset = statement.take_number("offset").value_or(0);
  const Transfer transfer = {Space::kGlobal, Access::kWrite, {4},   x[returns + 1].index,
                             x[returns],     x[returns + 2], offset};
  return [=, combine = kAtomics.at(name), to = x[0].index](Wave& wave) {
    const Addresses addresses = addresses_of(wave, transfer);
    const VectorRegister data = wave.vector(transfer.first_register);
    const Ticket ticket = wave.counters.issue_shared(returns ? kLoads : kStores);
    for_lanes(wave.exec(), [&](int lane) {
      const Bytes word = locate<4>(wave, transfer, lane, addresses[lane]);
      const Value old = read_word<4>(word, 0);
      require(!old.poison && !data.at(lane).poison, "poison reaches global memory");
      const uint32_t combined = combine(old.bits, data.bits[lane]);
      std::memcpy(word.data, &combined, 4);
      if (returns) wave.vector_to_load(to, ticket).set(lane, old);
    });
  };
}

Step decode_lds_add(Statement& statement) {
  const std::vector<Operand>& x = statement.operands;
  const int offset = statement.take_number("offset").value_or(0);
  const Transfer transfer = {Space::kLds, Access::kAtomic, {4}, x.at(1).index, x[0], {}, offset};
  return [=](Wave& wave) {
    const Addresses addresses = addresses_of(wave, transfer);
    const VectorRegister data = wave.vector(transfer.first_register);
    issue(wave, transfer);
    for_lanes(wave.exec(), [&](int lane) {
      const Bytes word = locate<4>(wave, transfer, lane, addresses[lane]);
      const Value old = read_word<4>(word, 0);
      const uint32_t sum = old.bits + data.bits[lane];
      std::memcpy(word.data, &sum, 4);
      if (old.poison || data.at(lane).poison) std::memset(word.poison, 0xff, 4);
    });
  };
}

// `name` is what follows the space's prefix.
Step decode_vector_access(Statement& statement, Space space, std::string name) {
  const bool is_load = strip_prefix(name, "load_");
  if (!is_load && !strip_prefix(name, "store_")) return {};
  const bool is_double = strip_prefix(name, "2addr_");
  const int stride = strip_prefix(name, "stride64_") ? 64 : 1;
  const std::optional<Width> width = parse_width(name);
  if (!width) return {};

  const std::vector<Operand>& x = statement.operands;
  const auto transfer = [&](int first_register, const char* offset, int unit) {
    return Transfer{space,
                    is_load ? Access::kRead : Access::kWrite,
                    *width,
                    first_register,
                    x.at(is_load ? 1 : 0),
                    space == Space::kLds ? Operand{} : x.at(2),
                    statement.take_number(offset).value_or(0) * unit};
  };
  const int data = x.at(is_load ? 0 : 1).index;
  if (!is_double) {
    take_cache_policy(statement);
    return step_of(transfer(data, "offset", 1));
  }
  const int unit = stride * width->bytes;
  const int more_data = is_load ? data + width->bytes / 4 : x.at(2).index;
  return step_of(transfer(data, "offset0", unit), transfer(more_data, "offset1", unit));
}

}  // namespace

Step decode_memory(Statement& statement) {
  std::string name = statement.opcode;
  if (name.starts_with("s_load_b")) return decode_scalar_load<4>(statement);
  if (name == "s_load_u8") return decode_scalar_load<1>(statement);
  // `src_shared_base` and its like are refused, so a flat address can only be a global one. Then
  // its data comes back in order with global loads, whatever it does to the counter of LDS.
  if (strip_prefix(name, "flat_")) {
    name = "global_" + name;
    statement.operands.emplace_back();  // no scalar base
  }
  if (strip_prefix(name, "global_atomic_")) return decode_atomic(statement, name);
  if (strip_prefix(name, "global_")) return decode_vector_access(statement, Space::kGlobal, name);
  if (strip_prefix(name, "scratch_")) return decode_vector_access(statement, Space::kScratch, name);
  if (name == "ds_add_u32") return decode_lds_add(statement);
  if (strip_prefix(name, "ds_")) return decode_vector_access(statement, Space::kLds, name);
  return {};
}

}  // namespace rdna
