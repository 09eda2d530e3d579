#include "base/host.h"

#include <sys/utsname.h>

#include <fstream>

namespace ckpt {

std::string get_host_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::string get_host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

}  // namespace ckpt
