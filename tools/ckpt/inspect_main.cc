#include "commands.h"

int main(int argc, char** argv) {
  std::vector<std::string> command_line(argv, argv + argc);
  command_line.at(0) = "inspect";
  return ckpt::cli::run_command_line(command_line);
}
