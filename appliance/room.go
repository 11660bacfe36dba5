package appliance

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

const (
	// nodeCost is the memory of an idle node, and peerCost what each peer that it sees adds, garbage included.
	nodeCost, peerCost = 4 << 20, 16 << 10
	// joinCost is what a node needs on top while it joins, and has every other node read a new list of peers.
	joinCost = 12 << 20
	// A node starts if all of them then leave the traffic a quarter of the budget. They go on until only an eighth is left.
	keptAtStart, keptAtLeast = 4, 8
	// assumedPeers is what a node is taken to see until one has joined. On a large tailnet,
	// starting them all to find out would get the process killed.
	assumedPeers = 5000
	// joinTakes is how long a node that is joining may keep others waiting.
	joinTakes = 10 * time.Second
	// adviceStep rounds the memory that a Problem asks for, so that it does not change with each peer.
	adviceStep = 32 << 20
	// unknownPeers is the count of a node that has not joined.
	unknownPeers = -1
)

// candidate is a node that is wanted.
type candidate struct {
	id string
	// runs is set if it has been started, and joining until it knows its peers or is slow to.
	runs, joining bool
	peers         int
}

// cost takes a node that has never joined to see usual peers. The home node's own cost is part of the program's.
func (c candidate) cost(usual int) int64 {
	peers := c.peers
	if peers == unknownPeers {
		peers = usual
	}
	if c.id == exposure.Home {
		return int64(peers) * peerCost
	}
	return nodeCost + int64(peers)*peerCost
}

// fitting is which candidates fit a budget.
type fitting struct {
	left []string
	// taken is what those that fit cost, and wanted what all would.
	taken, wanted int64
	// settled is set unless some node is about to join, after which more may fit.
	settled bool
}

// fit keeps the candidates that run, and then adds the others. Both go by their order, and the first always fits.
func fit(candidates []candidate, budget int64) fitting {
	usual := unknownPeers
	for _, c := range candidates {
		if c.runs {
			usual = max(usual, c.peers)
		}
	}
	feared := usual
	if usual == unknownPeers {
		usual, feared = 0, assumedPeers
	}
	var f fitting
	// known is what the nodes are known to cost, and expected what they may once those that are joining have.
	var known, expected, nodes, joining int64
	take := func(c candidate, joins bool) {
		f.taken += c.cost(usual)
		nodes++
		if joins {
			joining++
			expected += c.cost(feared)
		} else {
			expected += c.cost(usual)
		}
	}
	for _, c := range candidates {
		f.wanted += c.cost(usual)
		switch {
		case !c.runs:
		case nodes == 0 || known+c.cost(0) <= budget-budget/keptAtLeast:
			known += c.cost(0)
			take(c, c.joining)
		default:
			f.left = append(f.left, c.id)
		}
	}
	for _, c := range candidates {
		eachOther := (nodes + 1) * (joining + 1) * peerCost // each that joins may be a peer of all
		needed := expected + c.cost(feared) + eachOther + joining*joinCost
		switch {
		case c.runs:
		case nodes == 0 || c.id == exposure.Home || needed <= budget-budget/keptAtStart:
			take(c, true)
		default:
			f.left = append(f.left, c.id)
		}
	}
	f.wanted += int64(len(candidates)) * (int64(len(f.left)) + joining) * peerCost
	f.settled = joining == 0
	return f
}

// memoryToAdd returns by how much a limit must grow for nodes that cost so much to start.
func memoryToAdd(memoryLimit, cost int64) (more int64) {
	for {
		more += adviceStep
		if budget := limit.SizeUnder(memoryLimit + more); cost <= budget-budget/keptAtStart {
			return more
		}
	}
}

// nodeRoom says which nodes the process has memory for. It belongs to the fleet's loop.
type nodeRoom struct {
	// left has those that must not run, and refused the Problem of each for which that is certain.
	left    []string
	refused map[string]exposure.Problem
	// records are by ID. That of a node which was stopped stays, or it would be started again at once.
	records map[string]nodeRecord
	// joining is set while time alone may change the answer.
	joining bool
}

type nodeRecord struct {
	started time.Time
	peers   int
}

func (r *nodeRoom) leavesOut(id string) bool { return slices.Contains(r.left, id) }

// fitNodes decides which of the Fleet's nodes may run, and takes their cost out of the
// memory budget. It reports whether other nodes are left out than before.
func (f *fleet) fitNodes() (changed bool) {
	if f.cfg.MemoryLimit == 0 {
		return false
	}
	r := &f.room
	fitted := fit(f.candidates(), limit.SizeUnder(f.cfg.MemoryLimit))
	f.memory.SetAside(fitted.taken)
	changed = !slices.Equal(r.left, fitted.left)
	r.left, r.joining = fitted.left, !fitted.settled
	if !fitted.settled {
		maps.DeleteFunc(r.refused, func(id string, _ exposure.Problem) bool { return !r.leavesOut(id) })
		return changed
	}
	r.refused = map[string]exposure.Problem{}
	cure := fmt.Sprintf("add %d MiB to the memory limit, which makes room for all, or let each node see fewer peers",
		memoryToAdd(f.cfg.MemoryLimit, fitted.wanted)>>20)
	message := fmt.Sprintf("it gets no node, since the memory limit of %d MiB has no room for another", f.cfg.MemoryLimit>>20)
	for _, id := range r.left {
		r.refused[id] = exposure.NewProblem(exposure.Origin{}, exposure.NotEnoughMemory, message, cure)
	}
	return changed
}

// candidates also brings the records up to date.
func (f *fleet) candidates() (all []candidate) {
	records := make(map[string]nodeRecord, len(f.room.records))
	for n := range f.assigned.Running {
		if !f.has(n.ID) {
			continue
		}
		record, isKnown := f.room.records[n.ID]
		if !isKnown {
			record.peers = unknownPeers
		}
		c := candidate{id: n.ID}
		if j := f.jobs[n.ID]; j != nil && j.serves() {
			state := j.state()
			record.started = cmp.Or(record.started, time.Now())
			if len(state.Plan.Addrs) > 0 {
				record.peers = state.peers
			}
			hasFault := slices.ContainsFunc(state.problems, func(p exposure.Problem) bool { return isFault(p) && !isStarting(p) })
			c.runs, c.joining = true, record.peers == unknownPeers && !hasFault && time.Since(record.started) < joinTakes
		} else {
			record.started = time.Time{}
		}
		c.peers, records[n.ID] = record.peers, record
		all = append(all, c)
	}
	f.room.records = records
	return all
}

// recheckIn is how soon fitNodes must be called again, if nothing else happens.
func (r *nodeRoom) recheckIn() time.Duration {
	if r.joining && len(r.left) > 0 {
		return time.Second
	}
	return time.Hour
}
