// A simulation that does not use torch. Each run resumes and advances it by 100 steps.
#include <ckpt/ckpt.h>

#include <iostream>
#include <random>

int main(int argc, char** argv) try {
  const ckpt::Path path = argc > 1 ? argv[1] : "runs/walk";
  std::vector<float> positions(1000 * 3);
  std::mt19937 engine;
  int64_t step = 0;

  ckpt::TrainState state;
  state.add("positions", ckpt::Buffer(positions.data(), {1000, 3}))
      .add("engine", engine)
      .add("step", step);
  if (std::filesystem::exists(path)) ckpt::restore(state, path);

  for (const int64_t last_step = step + 100; step < last_step; ++step) {
    for (float& x : positions) x += engine() % 2 == 0 ? 1 : -1;
  }
  ckpt::save(state, path);
  std::cout << "step " << step << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
