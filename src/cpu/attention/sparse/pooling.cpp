#include "cpu/attention/sparse/pooling.h"

namespace stretto::cpu {

TileMeans::TileMeans(Call& call, const TensorView& tensor, const VideoTiles& video, DType rounding) {
  Dims shape = tensor.layout.shape;
  shape[2] = video.video_tiles;
  means_.resize(element_count(shape));
  view_ = {means_.data(), {DType::kFloat32, shape, contiguous_strides(shape)}};

  const Microkernels& micro = call.target().micro;
  const int64_t size = shape[3];
  const Heads from(tensor);
  Workspace workspace;
  const Scratch scratch = workspace.reserve(size, call.target().threads);
  const Launch launch = call.launch(workspace);
  launch.workers.for_each(shape[0] * shape[1] * shape[2], [&](int64_t task, int thread) {
    // Heads run fastest, since they are usually neighbours in memory.
    const int64_t head = task % shape[1];
    const int64_t tile = task / shape[1] % shape[2];
    const int64_t batch = task / shape[1] / shape[2];
    const Block mean{static_cast<float*>(Heads(view_).at(batch, head, tile)), size, 1, size};
    const Block row{scratch.in(launch, thread), size, 1, size};
    const Tile added[] = {tile_of(mean), tile_of(row)};
    const Range positions = video.tiles[tile];
    for (int64_t position = positions.begin; position < positions.end(); ++position) {
      micro.convert(from.rows(batch, head, video.tiles.order[position]), row, size);
      micro.map(Scalar::kAdd, added, mean);
    }
    const auto count = static_cast<float>(positions.count);
    const Tile divided[] = {tile_of(mean), {&count, 0, true}};
    micro.map(Scalar::kDiv, divided, mean);
    if (rounding != DType::kFloat32)
      micro.map(rounding == DType::kFloat16 ? Scalar::kRoundFloat16 : Scalar::kRoundBfloat16, divided, mean);
  });
}

TileScorer::TileScorer(const Microkernels& micro, const TensorView& means, int64_t query_heads)
    : micro_(micro),
      shape_(means.layout.shape),
      group_(query_heads / shape_[1]),
      head_floats_(round_up(shape_[2], micro.lanes) * shape_[3]),
      panels_(shape_[0] * shape_[1] * head_floats_) {
  const Range all{0, shape_[2]};
  for (int64_t head = 0; head < shape_[0] * shape_[1]; ++head) {
    for (int64_t panel = 0; panel < all.blocks(micro.panel_width); ++panel) {
      const Range tiles = all.block(panel, micro.panel_width);
      const int64_t width = round_up(tiles.count, micro.lanes);
      micro.convert(transposed(Heads(means).rows(head / shape_[1], head % shape_[1], tiles.begin)),
                    {&panels_[head * head_floats_ + tiles.begin * shape_[3]], width, shape_[3], tiles.count},
                    width);
    }
  }
}

void TileScorer::score(int64_t batch, int64_t query_head, const Tile& queries, const Block& scores) const {
  const float* head = &panels_[(batch * shape_[1] + query_head / group_) * head_floats_];
  const Range all{0, shape_[2]};
  for (int64_t panel = 0; panel < all.blocks(micro_.panel_width); ++panel) {
    const Range tiles = all.block(panel, micro_.panel_width);
    micro_.float32->multiply({.a = {reinterpret_cast<const Word*>(queries.data), queries.pitch},
                              .b = {reinterpret_cast<const Word*>(head + tiles.begin * shape_[3]),
                                    round_up(tiles.count, micro_.lanes)},
                              .words = shape_[3],
                              .c = {scores.data + tiles.begin, scores.pitch, scores.rows, tiles.count}});
  }
}

}  // namespace stretto::cpu
