package outbox

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// validateIndex checks the index read-only. Opening it for writing runs bbolt's own
// check, which on failure panics with the file locked, or on a goroutine of its own.
func validateIndex(path string) error {
	var file *os.File // shared with bbolt, since closing a second descriptor can release a POSIX lock
	db, err := bolt.Open(path, 0, &bolt.Options{
		Timeout: lockTimeout, ReadOnly: true,
		OpenFile: func(name string, flag int, mode os.FileMode) (_ *os.File, err error) {
			file, err = os.OpenFile(name, flag, mode)
			return file, err
		},
	})
	if errors.Is(err, bolterrors.ErrInvalid) || errors.Is(err, bolterrors.ErrChecksum) {
		return fmt.Errorf("%s is %w: %w", indexFile, ErrDamaged, err)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", indexFile, err)
	}
	err = recoverCorruption(func() error {
		return db.View(func(tx *bolt.Tx) error {
			pageSize := int64(db.Info().PageSize)
			validator := pageValidator{file: file, pageSize: pageSize, pageCount: uint64(tx.Size() / pageSize), visited: map[uint64]bool{}}
			return validator.validateTree(uint64(tx.Cursor().Bucket().Root()), nil, nil)
		})
	})
	if err != nil {
		err = fmt.Errorf("%s is %w: %w", indexFile, ErrDamaged, err)
	}
	return errors.Join(err, db.Close())
}

// recoverCorruption converts the panic caused by an out-of-range offset into an error.
func recoverCorruption(read func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	return read()
}

// The layout of bbolt's file format, version 2, with sizes in bytes:
//
//	page header:    id (8), flags (2), element count (2), overflow page count (4)
//	branch element: key offset (4), key size (4), child page id (8)
//	leaf element:   flags (4), key offset (4), key size (4), value size (4)
//	bucket value:   root page id (8), sequence (8), and an inline leaf page if that id is 0
const (
	pageHeaderSize   = 16
	pageElementSize  = 16
	bucketHeaderSize = 16

	branchPageFlag    = 1
	leafPageFlag      = 2
	bucketElementFlag = 1
)

// pageValidator checks the B+tree invariants that bbolt asserts or assumes.
type pageValidator struct {
	file      *os.File
	pageSize  int64
	pageCount uint64
	visited   map[uint64]bool
}

// validateTree requires ascending keys in [minKey, maxKey) under pageID. A nil bound is unlimited.
func (v *pageValidator) validateTree(pageID uint64, minKey, maxKey []byte) error {
	page, err := v.readPage(pageID)
	if err == nil {
		err = v.validatePage(page, minKey, maxKey)
	}
	if err != nil {
		return fmt.Errorf("page %d: %w", pageID, err)
	}
	return nil
}

func (v *pageValidator) validatePage(page, minKey, maxKey []byte) (err error) {
	order := binary.NativeEndian
	flags, count := order.Uint16(page[8:]), int(order.Uint16(page[10:]))
	isLeaf := flags == leafPageFlag
	if !isLeaf && (flags != branchPageFlag || count == 0) {
		return fmt.Errorf("invalid flags %#x for %d elements", flags, count)
	}
	for i := count - 1; i >= 0 && err == nil; i-- {
		element := page[pageHeaderSize+i*pageElementSize:]
		keyFields := element
		if isLeaf {
			keyFields = element[4:]
		}
		data, keySize := element[order.Uint32(keyFields):], order.Uint32(keyFields[4:])
		key := data[:keySize]
		if bytes.Compare(key, minKey) < 0 || maxKey != nil && bytes.Compare(key, maxKey) >= 0 {
			return fmt.Errorf("key %d is out of order", i)
		}
		if !isLeaf {
			err = v.validateTree(order.Uint64(element[8:]), key, maxKey)
		} else if value := data[keySize:][:order.Uint32(element[12:])]; order.Uint32(element)&bucketElementFlag != 0 {
			err = v.validateBucket(slices.Clip(value))
		}
		maxKey = key
	}
	return err
}

func (v *pageValidator) validateBucket(value []byte) error {
	inlinePage := value[bucketHeaderSize:]
	if rootID := binary.NativeEndian.Uint64(value); rootID != 0 {
		return v.validateTree(rootID, nil, nil)
	}
	if binary.NativeEndian.Uint16(inlinePage[8:]) != leafPageFlag {
		return errors.New("an inline bucket is not a leaf page")
	}
	return v.validatePage(inlinePage, nil, nil)
}

// readPage returns a page with its overflow pages, and marks them visited.
func (v *pageValidator) readPage(pageID uint64) ([]byte, error) {
	var header [pageHeaderSize]byte
	offset := int64(pageID) * v.pageSize
	if _, err := v.file.ReadAt(header[:], offset); err != nil {
		return nil, err
	}
	length := uint64(binary.NativeEndian.Uint32(header[12:])) + 1
	if binary.NativeEndian.Uint64(header[:]) != pageID || pageID >= v.pageCount || length > v.pageCount-pageID {
		return nil, errors.New("invalid page id or overflow count")
	}
	for id := pageID; id < pageID+length; id++ {
		if v.visited[id] {
			return nil, errors.New("referenced twice")
		}
		v.visited[id] = true
	}
	page := make([]byte, int64(length)*v.pageSize)
	_, err := v.file.ReadAt(page, offset)
	return page, err
}
