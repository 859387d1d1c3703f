// For a crew, some rows of a strip of one slab [length, inner]. With an `inner` of 1, that is a part of one long row.
#pragma once

#include "column.cuh"
#include "crew.cuh"

// Its twin is in src/cuda/columns.rs.
struct Strips {
    i64 outer, length, inner;
    // Of a piece.
    i64 width, height;

    __device__ i64 count() const { return outer * ((inner + width - 1) / width); }
};

template <class T>
struct ColumnPiece : ColumnTile<T> {
    Board board;

    __device__ ColumnPiece(float* sheets, i64 strip, const Strips& all)
        : ColumnTile<T>(strip, all.outer, all.length, all.inner, all.width, 1), board(sheets, strip) {
        const i64 top = blockIdx.x * all.height;
        this->start += top * all.inner;
        this->length = strip < all.count() ? min(all.length - top, all.height) : 0;
        this->slabs = 1;
    }

    template <class F>
    __device__ float reduce(F f, float value, float neutral) const {
        const bool exists = threadIdx.x < this->columns && this->length > 0;
        const Board::Line line = {exists, threadIdx.x, blockDim.x, Team{threadIdx.y, blockDim.y}};
        return reduce_column(f, board.exchange(f, reduce_column(f, value), neutral, blockDim.x, line));
    }
};
