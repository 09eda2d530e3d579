#include "commands.h"

int main(int argc, char** argv) { return ckpt::cli::run_command_line({argv + 1, argv + argc}); }
