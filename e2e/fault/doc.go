// Package fault breaks what the appliance depends on, one thing at a time, while a
// stock client sends checked traffic through each engine. Every test expects that
// no byte is corrupted, unrelated flows go on, the fault is visible while it lasts,
// and afterwards the same node serves with no more resources than before.
//
// Each fault happens once, or repeats for as long as -soak says. -seed repeats the
// random choices of an earlier run. The tests need Linux and root, and skip otherwise.
package fault
