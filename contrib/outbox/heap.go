package outbox

// heapElement orders itself, and records its index so that it can be removed. The index is -1 outside a heap.
type heapElement[T any] interface {
	isBefore(other T) bool
	setHeapIndex(index int)
}

// minHeap implements heap.Interface.
type minHeap[T heapElement[T]] []T

func (h minHeap[T]) Len() int           { return len(h) }
func (h minHeap[T]) Less(i, j int) bool { return h[i].isBefore(h[j]) }

func (h minHeap[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].setHeapIndex(i)
	h[j].setHeapIndex(j)
}

func (h *minHeap[T]) Push(element any) {
	element.(T).setHeapIndex(len(*h))
	*h = append(*h, element.(T))
}

func (h *minHeap[T]) Pop() any {
	lastIndex := len(*h) - 1
	element := (*h)[lastIndex]
	element.setHeapIndex(-1)
	clear((*h)[lastIndex:])
	*h = (*h)[:lastIndex]
	return element
}
