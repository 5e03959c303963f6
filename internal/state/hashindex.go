package state

import (
	"hash/maphash"
	"math/bits"
	"sync/atomic"
)

var indexSeed = maphash.MakeSeed()

// hashIndex is a map whose readers take no lock, and whose writers must hold one.
// A sync.Map would hash its keys by reflection, and follow more pointers. Its zero value is empty.
type hashIndex[K comparable, V any] struct {
	buckets atomic.Pointer[[]atomic.Pointer[indexNode[K, V]]] // a power of two
}

type indexNode[K comparable, V any] struct {
	hash  uint64
	next  atomic.Pointer[indexNode[K, V]]
	value *V
	key   K
}

func getBucket[N any](buckets []N, hash uint64) *N { return &buckets[hash&uint64(len(buckets)-1)] }

// findLink returns the link to the node of key, or nil.
func (x *hashIndex[K, V]) findLink(key K) (*atomic.Pointer[indexNode[K, V]], *indexNode[K, V]) {
	buckets := x.buckets.Load()
	if buckets == nil {
		return nil, nil
	}
	hash := maphash.Comparable(indexSeed, key)
	for link := getBucket(*buckets, hash); ; {
		node := link.Load()
		if node == nil || node.hash == hash && node.key == key {
			return link, node
		}
		link = &node.next
	}
}

func (x *hashIndex[K, V]) find(key K) *V {
	if _, node := x.findLink(key); node != nil {
		return node.value
	}
	return nil
}

// add requires a key that is absent from an index of size entries.
func (x *hashIndex[K, V]) add(key K, value *V, size int) {
	buckets := x.buckets.Load()
	if buckets == nil || 2*size >= len(*buckets) {
		// Readers may still be on the old nodes, so each is copied.
		buckets = new(make([]atomic.Pointer[indexNode[K, V]], 1<<bits.Len(uint(2*size))))
		for oldKey, oldValue := range x.all {
			insertNode(*buckets, oldKey, oldValue)
		}
		x.buckets.Store(buckets)
	}
	insertNode(*buckets, key, value)
}

func insertNode[K comparable, V any](buckets []atomic.Pointer[indexNode[K, V]], key K, value *V) {
	node := &indexNode[K, V]{hash: maphash.Comparable(indexSeed, key), key: key, value: value}
	bucket := getBucket(buckets, node.hash)
	node.next.Store(bucket.Load())
	bucket.Store(node)
}

func (x *hashIndex[K, V]) remove(key K) {
	if link, node := x.findLink(key); node != nil {
		link.Store(node.next.Load())
	}
}

func (x *hashIndex[K, V]) all(yield func(K, *V) bool) {
	buckets := x.buckets.Load()
	for i := 0; buckets != nil && i < len(*buckets); i++ {
		for node := (*buckets)[i].Load(); node != nil; node = node.next.Load() {
			if !yield(node.key, node.value) {
				return
			}
		}
	}
}
