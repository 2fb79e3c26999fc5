#include "kernel.h"

#include <sstream>

namespace rdna {
namespace {

// Of one workgroup: a few seconds' worth, and hundreds of times what a test needs.
constexpr uint64_t kMostInstructions = 100'000'000;

uint32_t field(uint32_t word, int first, int count = 1) {
  return word >> first & ((1u << count) - 1);
}

Generation generation_of(const std::string& target) {
  if (target.starts_with("gfx11")) return Generation::kGfx11;
  if (target.starts_with("gfx120")) return Generation::kGfx12;
  fail("unknown target " + target);
}

void check_modes(const KernelDescriptor& descriptor, Generation generation) {
  constexpr uint32_t kKernargPointer = 1 << 3, kWave32 = 1 << 10, kNearestWithSubnormals = 0xf0;
  require((descriptor.properties & ~kKernargPointer) == kWave32 && !descriptor.kernarg_preload,
          "unknown kernel properties: only wave32 with a kernarg pointer is modelled");
  const bool is_ieee = generation == Generation::kGfx12 || field(descriptor.rsrc1, 23);
  const bool saturates_float16 = field(descriptor.rsrc1, 26);
  require(field(descriptor.rsrc1, 12, 8) == kNearestWithSubnormals && is_ieee && !saturates_float16,
          "unknown float mode");
}

Step decode_single(Statement& statement, Generation generation) {
  for (const auto decoder : {decode_control, decode_cross_lane, decode_memory, decode_arithmetic}) {
    if (Step step = decoder(statement)) return step;
  }
  return decode_wmma(statement, generation);
}

Step decode_text(const std::string& text, Generation generation) {
  const size_t split = text.find("::");
  std::vector<Statement> parts = {Statement(text.substr(0, split))};
  if (split != text.npos) parts.emplace_back(text.substr(split + 2));
  Step step =
      parts.size() == 2 ? decode_dual(parts[0], parts[1]) : decode_single(parts[0], generation);
  if (!step) fail("unknown opcode " + parts[0].opcode);
  for (const Statement& part : parts) {
    if (!part.modifiers.empty()) fail("unknown modifier " + part.modifiers.begin()->first);
  }
  return step;
}

// Lets a launch read a buffer that the runtime owns.
class Mapping {
 public:
  Mapping(GlobalMemory& global, std::vector<uint8_t>& bytes)
      : global_(global), data_(bytes.data()) {
    global.add(data_, bytes.size(), GlobalMemory::kInput);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { global_.remove(data_); }

 private:
  GlobalMemory& global_;
  void* data_;
};

}  // namespace

Kernel::Kernel(CodeObject& code, const std::string& name, const std::string& objdump)
    : name_(name),
      image_(code.image()),
      metadata_(*code.kernel(name)),
      generation_(generation_of(code.target())) {
  const uint64_t offset = code.offset_of(metadata_[".symbol"].text);
  std::memcpy(&descriptor_, &image_[offset], sizeof(descriptor_));
  check_modes(descriptor_, generation_);
  entry_ = offset + descriptor_.entry_offset;
  decode(code.disassemble(name, objdump));
}

void Kernel::decode(const std::vector<Line>& lines) {
  std::map<std::string, std::string> example_of_problem;
  for (const Line& line : lines) {
    program_.resize((line.offset - entry_) / 4);
    try {
      program_.push_back({decode_text(line.text, generation_), line.bytes, 0, line.text});
    } catch (const Fault& fault) {
      example_of_problem.emplace(fault.what(), line.text);
    }
  }
  std::string report;
  for (const auto& [problem, text] : example_of_problem)
    report += "\n" + problem + " in `" + text + "`";
  if (!report.empty()) fail("cannot decode " + name_ + ":" + report);
}

std::vector<uint8_t> Kernel::kernarg_of(const Launch& launch) const {
  const std::map<std::string, uint64_t> hidden = {
      {"hidden_block_count_x", launch.blocks[0]},
      {"hidden_block_count_y", launch.blocks[1]},
      {"hidden_block_count_z", launch.blocks[2]},
      {"hidden_group_size_x", launch.threads},
      {"hidden_group_size_y", 1},
      {"hidden_group_size_z", 1},
      {"hidden_grid_dims", launch.blocks[2] > 1   ? 3
                           : launch.blocks[1] > 1 ? 2
                                                  : 1},
      {"hidden_dynamic_lds_size", launch.dynamic_lds_bytes}};
  // The compiler may widen a load up to the segment's alignment.
  std::vector<uint8_t> bytes((descriptor_.kernarg_bytes + 15) / 16 * 16);
  const Metadata* arguments = metadata_.find(".args");
  if (!arguments) return bytes;
  void** next = launch.arguments;
  for (const Metadata& argument : arguments->items) {
    const std::string& kind = argument[".value_kind"].text;
    uint8_t* to = &bytes.at(argument[".offset"].number);
    if (!kind.starts_with("hidden_")) {
      std::memcpy(to, *next++, argument[".size"].number);
    } else if (hidden.contains(kind)) {
      std::memcpy(to, &hidden.at(kind), argument[".size"].number);
    }
  }
  return bytes;
}

void Kernel::start(Wave& wave, const Launch& launch, Block block, const void* kernarg) const {
  wave.pc = reinterpret_cast<uint64_t>(&image_[entry_]);
  if (field(descriptor_.properties, 3)) {
    wave.set_scalar({Operand::kScalar, 0, 2}, {reinterpret_cast<uint64_t>(kernarg)});
  }
  if (generation_ == Generation::kGfx12) {
    wave.set_scalar(kFirstTtmp + 9, {block[0]});
    wave.set_scalar(kFirstTtmp + 7, {block[1] | block[2] << 16});
  } else {
    int next = field(descriptor_.rsrc2, 1, 5);  // after the user's registers
    for (int axis = 0; axis < 3; ++axis) {
      if (field(descriptor_.rsrc2, 7 + axis)) wave.set_scalar(next++, {block[axis]});
    }
  }
  const uint32_t first_thread = wave.index * kLanes;
  const uint32_t lanes = std::min<uint32_t>(kLanes, launch.threads - first_thread);
  wave.set_scalar(kExec, {kAllLanes >> (kLanes - lanes)});
  for_lanes(wave.exec(), [&](int lane) { wave.vector(0).set(lane, {first_thread + lane}); });
  wave.scratch.fill(LocalMemory("scratch", descriptor_.scratch_bytes));
}

void Kernel::run(const Launch& launch, GlobalMemory& global) {
  std::vector<uint8_t> kernarg = kernarg_of(launch);
  const Mapping arguments(global, kernarg), constants(global, image_);
  for (uint32_t z = 0; z < launch.blocks[2]; ++z) {
    for (uint32_t y = 0; y < launch.blocks[1]; ++y) {
      for (uint32_t x = 0; x < launch.blocks[0]; ++x)
        run_block(launch, {x, y, z}, kernarg.data(), global);
    }
  }
}

void Kernel::run_block(const Launch& launch, Block block, const void* kernarg,
                       GlobalMemory& global) {
  Lds lds(descriptor_.lds_bytes + launch.dynamic_lds_bytes);
  global.start_workgroup();
  thread_local std::vector<Wave>
      waves;  // kept, because allocating them costs more than small kernels
  waves.clear();
  while (waves.size() * kLanes < launch.threads) {
    start(waves.emplace_back(waves.size(), global, lds), launch, block, kernarg);
  }
  uint64_t budget = kMostInstructions;
  const auto has_ended = [](const Wave& wave) { return wave.state == Wave::kEnded; };
  for (; !std::ranges::all_of(waves, has_ended); lds.pass_barrier()) {
    for (Wave& wave : waves) {
      try {
        if (!has_ended(wave)) run_to_barrier(wave, budget);
      } catch (const Fault& fault) {
        std::ostringstream report;
        report << fault.what() << " (wave " << wave.index << " of workgroup " << block[0] << ','
               << block[1] << ',' << block[2] << " of " << name_ << ')';
        fail(report.str());
      }
    }
  }
}

void Kernel::run_to_barrier(Wave& wave, uint64_t& budget) {
  const uint64_t first = reinterpret_cast<uint64_t>(&image_[entry_]);
  for (wave.state = Wave::kRunning; wave.state == Wave::kRunning;) {
    const uint64_t word = (wave.pc - first) / 4;
    require(word < program_.size() && program_[word].step, "a jump to no instruction");
    require(budget-- > 0, "the workgroup does not end");
    Instruction& instruction = program_[word];
    wave.pc += instruction.bytes;
    ++instruction.executions;
    try {
      instruction.step(wave);
    } catch (const Fault& fault) {
      std::ostringstream report;
      report << fault.what() << ", in `" << instruction.text << "` at 0x" << std::hex
             << entry_ + 4 * word;
      fail(report.str());
    }
  }
}

std::string Kernel::take_profile() {
  std::string profile;
  for (Instruction& instruction : program_) {
    if (!instruction.executions) continue;
    profile +=
        name_ + '\t' + std::to_string(instruction.executions) + '\t' + instruction.text + '\n';
    instruction.executions = 0;
  }
  return profile;
}

}  // namespace rdna
