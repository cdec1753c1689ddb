#include "ep/chunk_writer.h"

#include <gtest/gtest.h>

#include <random>

namespace stretto::ep {
namespace {

/// Writes chunks whose cost is 1 if cached, give or take a tenth, and counts those that were streamed.
int streamed_of(int chunks, double streamed_cost, StoreChoice& choice) {
  std::mt19937 random(chunks);
  std::uniform_real_distribution noise(0.9, 1.1);
  int streamed = 0;
  for (int i = 0; i < chunks; ++i) {
    const bool streams = choice.streams();
    streamed += int{streams};
    choice.record((streams ? streamed_cost : 1) * noise(random));
  }
  return streamed;
}

TEST(StoreChoice, AShortStreamStaysInTheCaches) {
  StoreChoice choice;
  EXPECT_EQ(streamed_of(5, 0.1, choice), 0);
}

TEST(StoreChoice, ATieStaysInTheCachesButForTrials) {
  StoreChoice choice;
  const int streamed = streamed_of(1000, 1, choice);
  EXPECT_GT(streamed, 0);
  EXPECT_LT(streamed, 40);
}

TEST(StoreChoice, FollowsAReaderThatMoves) {
  StoreChoice choice;
  EXPECT_GT(streamed_of(200, 0.5, choice), 180);
  streamed_of(50, 1.2, choice);
  EXPECT_LT(streamed_of(200, 1.2, choice), 10);
  streamed_of(50, 0.5, choice);
  EXPECT_GT(streamed_of(200, 0.5, choice), 190);
}

TEST(StoreChoice, OneInterruptedChunkChangesNothing) {
  for (int before = 100; before < 140; ++before) {
    StoreChoice choice;
    streamed_of(before, 0.5, choice);
    choice.record(1000);
    EXPECT_GT(streamed_of(20, 0.5, choice), 16) << before;
  }
}

}  // namespace
}  // namespace stretto::ep
