// Package benchmarks compares holdfast with other libraries. Its subdirectories hold the
// outage simulations and the tests with real clients and servers. It is a module
// of its own so that none of their dependencies reach holdfast's users.
package benchmarks
