package tus

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/holdfast/holdfast/internal/nethttp"
)

const blockSize = 256 << 10

// verifiedSource returns only blocks that match their initial checksum, so the server
// always holds a prefix of the content that fingerprint identifies. It is not safe for concurrent use.
type verifiedSource struct {
	reader      io.ReaderAt
	size        int64
	fingerprint string
	checksums   []uint64 // one for each block; nil under Options.SourceVersion

	buffer      []byte
	block       []byte // the last verified block, in buffer
	blockOffset int64
}

func newVerifiedSource(ctx context.Context, reader io.ReaderAt, size int64, version string) (*verifiedSource, error) {
	s := &verifiedSource{reader: reader, size: size, buffer: make([]byte, min(size, blockSize))}
	for offset := int64(0); offset < size && version == ""; offset += blockSize {
		if ctx.Err() != nil {
			return nil, nethttp.ContextError(ctx)
		}
		block, err := s.readBlock(offset)
		if err != nil {
			return nil, err
		}
		s.checksums = append(s.checksums, computeChecksum(block))
	}
	digest := sha256.New()
	digest.Write([]byte(version))
	_ = binary.Write(digest, binary.BigEndian, s.checksums) // a hash never fails
	s.fingerprint = fmt.Sprintf("%x", digest.Sum(nil))
	return s, nil
}

// computeChecksum uses two polynomials, because a CRC misses any change to a record that ends with the same CRC.
func computeChecksum(block []byte) uint64 {
	return uint64(crc32.ChecksumIEEE(block))<<32 | uint64(crc32.Checksum(block, crc32.MakeTable(crc32.Castagnoli)))
}

func (s *verifiedSource) readBlock(offset int64) ([]byte, error) {
	block := s.buffer[:min(blockSize, s.size-offset)]
	n, err := s.reader.ReadAt(block, offset)
	switch {
	case n == len(block):
		return block, nil
	case err == nil || errors.Is(err, io.EOF):
		return nil, fmt.Errorf("%w: it has no byte at offset %d, and size is %d", ErrSourceChanged, offset+int64(n), s.size)
	}
	return nil, fmt.Errorf("reading the source at offset %d: %w", offset, err)
}

// readVerified returns the bytes from offset to the end of its block, which are valid until the next call.
func (s *verifiedSource) readVerified(offset int64) ([]byte, error) {
	start := offset - offset%blockSize
	if s.block == nil || s.blockOffset != start {
		s.block = nil
		block, err := s.readBlock(start)
		if err != nil {
			return nil, err
		}
		if s.checksums != nil && computeChecksum(block) != s.checksums[start/blockSize] {
			return nil, fmt.Errorf("%w: the block at offset %d has a different checksum", ErrSourceChanged, start)
		}
		s.block, s.blockOffset = block, start
	}
	return s.block[offset-start:], nil
}
