#include "base/subprocess.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>

#include "ckpt/base/error.h"

namespace ckpt {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Property;
using testing::Throws;

void expect_command_error(const std::string& command, std::chrono::duration<double> timeout,
                          ErrorCode code, const std::string& text) {
  EXPECT_THAT(
      [&] { run_shell_command(command, "the helper", timeout); },
      Throws<Error>(AllOf(Property(&Error::code, code), Property(&Error::what, HasSubstr(text)))));
}

TEST(Subprocess, ExchangesMessagesLargerThanSocketBuffer) {
  Subprocess child([](const Subprocess::Channel& parent) {
    parent.send(parent.receive() + "!");
    parent.send("");
  });
  const std::string message(3 << 20, 'x');
  child.send(message);
  EXPECT_TRUE(child.receive() == message + "!");
  EXPECT_EQ(child.receive(), "");
  EXPECT_EQ(child.receive(), std::nullopt);
  EXPECT_TRUE(child.has_exited());
}

TEST(Subprocess, ReportsSignalAndException) {
  Subprocess killed([](const Subprocess::Channel&) { raise(SIGKILL); });
  EXPECT_EQ(killed.receive(), std::nullopt);
  EXPECT_EQ(killed.format_exit_status(), "Killed");
  Subprocess throwing([](const Subprocess::Channel&) { throw std::runtime_error("failure"); });
  EXPECT_EQ(throwing.receive(), std::nullopt);
  EXPECT_EQ(throwing.format_exit_status(), "exit status 1");
}

TEST(Subprocess, StalledChildTimesOutAndIsKilledByDestructor) {
  pid_t pid = 0;
  {
    Subprocess child([](const Subprocess::Channel& parent) {
      parent.send(std::to_string(getpid()));
      pause();
    });
    pid = std::stoi(child.receive().value_or(""));
    EXPECT_EQ(child.receive(std::chrono::steady_clock::now() + 30ms), std::nullopt);
    EXPECT_FALSE(child.has_exited());
  }
  EXPECT_NE(kill(pid, 0), 0);
}

TEST(Subprocess, DetectsExitWhenSigchldIsIgnored) {
  const auto previous_handler = std::signal(SIGCHLD, SIG_IGN);
  Subprocess child([](const Subprocess::Channel& parent) { parent.send("result"); });
  EXPECT_EQ(child.receive(), "result");
  EXPECT_EQ(child.receive(), std::nullopt);
  std::signal(SIGCHLD, previous_handler);
}

TEST(ShellCommand, ReturnsStandardOutput) {
  EXPECT_EQ(run_shell_command("echo one; printf '%s' \"t w o\"", "the helper", 30s), "one\nt w o");
}

TEST(ShellCommand, FailureTimeoutAndExcessOutputThrow) {
  expect_command_error("echo secret; exit 3", 30s, ErrorCode::kIo,
                       "the helper failed (exit status 3).");
  expect_command_error("exec sleep 30", 50ms, ErrorCode::kTimeout, "within 0.05 s");
  expect_command_error("exec yes", 30s, ErrorCode::kIo, "printed more than");
}

}  // namespace
}  // namespace ckpt
