package outbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"sync"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// index stores the records. Concurrent writes share one commit.
type index struct {
	db     *bolt.DB
	bodies bodyStore

	commitMu  sync.Mutex
	batchMu   sync.Mutex
	nextBatch *writeBatch
}

type writeBatch struct {
	values      map[string][]byte // a nil value deletes the key
	hasNewFiles bool
	done        chan struct{}
	err         error
}

// lockTimeout is the shortest that bbolt accepts: zero disables the timeout.
const lockTimeout = time.Nanosecond

func openIndex(path string, bodies bodyStore) (*index, error) {
	info, err := os.Stat(path)
	isNew := errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0
	if isNew {
		err = bodies.requireEmpty()
	} else {
		err = validateIndex(path)
	}
	x := &index{bodies: bodies}
	if err == nil {
		err = x.open(path, isNew)
	}
	if errors.Is(err, bolterrors.ErrTimeout) {
		err = ErrLocked
	}
	return x, err
}

func (x *index) open(path string, isNew bool) (err error) {
	// A stored free list would be rewritten by every commit, and grows as a backlog drains.
	x.db, err = bolt.Open(path, 0o600, &bolt.Options{Timeout: lockTimeout, NoFreelistSync: true, FreelistType: bolt.FreelistMapType})
	if err != nil {
		if isNew && !errors.Is(err, bolterrors.ErrTimeout) {
			_ = os.Remove(path) // a partial header would fail every later Open
		}
		return err
	}
	if err = x.requireVersion(); err != nil {
		return errors.Join(err, x.db.Close())
	}
	return nil
}

// requireVersion rejects an unknown format version, and initializes an empty index.
func (x *index) requireVersion() error {
	tx, err := x.db.Begin(true)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // fails only after Commit
	if first, _ := tx.Cursor().First(); first != nil {
		var version []byte
		if meta := tx.Bucket([]byte(metaBucket)); meta != nil {
			version = meta.Get([]byte(versionKey))
		}
		switch _, parseErr := strconv.Atoi(string(version)); {
		case parseErr == nil && string(version) != formatVersion:
			return fmt.Errorf("%s has format version %q, and this release reads only version %s", indexFile, version, formatVersion)
		case parseErr != nil || tx.Bucket([]byte(entriesBucket)) == nil:
			return fmt.Errorf("%s is %w: it has no format version or no %s bucket", indexFile, ErrDamaged, entriesBucket)
		}
		return nil
	}
	if err = x.bodies.requireEmpty(); err != nil {
		return err
	}
	meta, err := tx.CreateBucket([]byte(metaBucket))
	if err != nil {
		return err
	}
	if _, err = tx.CreateBucket([]byte(entriesBucket)); err != nil {
		return err
	}
	if err = meta.Put([]byte(versionKey), []byte(formatVersion)); err != nil {
		return err
	}
	return tx.Commit()
}

func (x *index) view(read func(entries *bolt.Bucket) error) error {
	return translateClosedError(x.db.View(func(tx *bolt.Tx) error { return read(tx.Bucket([]byte(entriesBucket))) }))
}

func translateClosedError(err error) error {
	if errors.Is(err, bolterrors.ErrDatabaseNotOpen) {
		return ErrClosed
	}
	return err
}

func (x *index) get(id string) (r *record, err error) {
	err = x.view(func(entries *bolt.Bucket) error {
		value := entries.Get([]byte(id))
		if value == nil {
			return ErrNotFound
		}
		r, err = decodeRecord(id, value)
		return err
	})
	return r, err
}

// scan visits the records after afterID in order until visit returns false. A damaged record is nil.
func (x *index) scan(afterID string, visit func(id string, r *record) bool) error {
	return x.view(func(entries *bolt.Bucket) error {
		cursor := entries.Cursor()
		for key, value := cursor.Seek([]byte(afterID + "\x00")); key != nil; key, value = cursor.Next() {
			id := string(key)
			if r, _ := decodeRecord(id, value); !visit(id, r) {
				break
			}
		}
		return nil
	})
}

// put returns once r is durable. hasNewFile means that r references a file whose directory entry is not yet synced.
func (x *index) put(id string, r *record, hasNewFile bool) error {
	value, err := encodeRecord(id, r)
	if err != nil {
		return err
	}
	return x.write(id, value, hasNewFile)
}

func (x *index) delete(id string) error { return x.write(id, nil, false) }

// write joins the batch that accumulates while the previous one commits. Unlike
// bbolt's Batch, it adds no delay for a single writer.
func (x *index) write(id string, value []byte, hasNewFile bool) error {
	x.batchMu.Lock()
	isLeader := x.nextBatch == nil
	if isLeader {
		x.nextBatch = &writeBatch{values: map[string][]byte{}, done: make(chan struct{})}
	}
	batch := x.nextBatch
	batch.values[id], batch.hasNewFiles = value, batch.hasNewFiles || hasNewFile
	x.batchMu.Unlock()

	if isLeader {
		x.commitMu.Lock()
		defer x.commitMu.Unlock()
		x.batchMu.Lock()
		x.nextBatch = nil
		x.batchMu.Unlock()
		batch.err = translateClosedError(x.commit(batch))
		close(batch.done)
	}
	<-batch.done
	return batch.err
}

func (x *index) commit(batch *writeBatch) error {
	if batch.hasNewFiles {
		if err := syncDirectory(string(x.bodies)); err != nil {
			return err
		}
	}
	return x.db.Update(func(tx *bolt.Tx) (err error) {
		entries := tx.Bucket([]byte(entriesBucket))
		for id, value := range batch.values {
			if value == nil {
				err = entries.Delete([]byte(id))
			} else {
				err = entries.Put([]byte(id), value)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
