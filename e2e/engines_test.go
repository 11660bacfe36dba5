//go:build linux

package e2e

import (
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// behaviours is what a user must see, whichever engine forwards.
var behaviours = map[string]func(*testing.T, lab.Engine){
	"DNATToIPv4":                              testDNATToIPv4,
	"DNATToIPv6":                              testDNATToIPv6,
	"NamedPortWinsOverDNAT":                   testNamedPortWinsOverDNAT,
	"DNSBackend":                              testDNSBackend,
	"ProxyProtocol":                           testProxyProtocol,
	"VIPCarriesEveryPort":                     testVIPCarriesEveryPort,
	"VIPServesHTTP":                           testVIPServesHTTP,
	"VIPHoldsPacketsUntilApproved":            testVIPHoldsPacketsUntilApproved,
	"HostsAServiceThatExists":                 testHostsAServiceThatExists,
	"SubnetRoutes":                            testSubnetRoutes,
	"RouteIsServedOnlyWhileApproved":          testRouteIsServedOnlyWhileApproved,
	"ExitNode":                                testExitNode,
	"DNATToThePodSparesTheAdminPort":          testDNATToThePodSparesTheAdminPort,
	"IdentityHeaders":                         testIdentityHeaders,
	"FunnelFlag":                              testFunnelFlag,
	"AdminEndpoints":                          testAdminEndpoints,
	"RefusalsAreCountedByReason":              testRefusalsAreCountedByReason,
	"Limits":                                  testLimits,
	"DrainLetsOpenFlowsFinish":                testDrainLetsOpenFlowsFinish,
	"DrainResetsWhatOutlastsTheTimeout":       testDrainResetsWhatOutlastsTheTimeout,
	"IdleApplianceExitsAtOnce":                testIdleApplianceExitsAtOnce,
	"HandoverWaitsForAnOpenFlow":              testHandoverWaitsForAnOpenFlow,
	"SecondSignalSkipsTheHandover":            testSecondSignalSkipsTheHandover,
	"ReloadEndsOnlyWhatItRemoves":             testReloadEndsOnlyWhatItRemoves,
	"DeadPeerIsReapedAndIdlePeerIsKept":       testDeadPeerIsReapedAndIdlePeerIsKept,
	"SilentBackendIsReapedWithAQueryInFlight": testSilentBackendIsReapedWithAQueryInFlight,
	"UDPSessionExpiresOnlyWhenIdle":           testUDPSessionExpiresOnlyWhenIdle,
	"QuietUDPSessionLastsItsTimeout":          testQuietUDPSessionLastsItsTimeout,
	"OneOutsidePortForEachClientPort":         testOneOutsidePortForEachClientPort,
	"SourceRanges":                            testSourceRanges,
	"PortRanges":                              testPortRanges,
	"TFTP":                                    testTFTP,
	"ChangedBackend":                          testChangedBackend,
	"FlappingDNS":                             testFlappingDNS,
	"LargeTransfersWithoutICMP":               testLargeTransfersWithoutICMP,
	"PayloadIsCounted":                        testPayloadIsCounted,
	"HostsInTheTailnetsRange":                 testHostsInTheTailnetsRange,
}

func TestEngines(t *testing.T) { runOn(t, lab.Engines, behaviours) }

// kernelBehaviours is what must hold with each firewall.
var kernelBehaviours = map[string]func(*testing.T, lab.Engine){
	"OtherProtocol":           testOtherProtocol,
	"MSSIsClamped":            testMSSIsClamped,
	"PodIsClosedToTheTailnet": testPodIsClosedToTheTailnet,
	"TailnetIsClosedToTheLAN": testTailnetIsClosedToTheLAN,
	"HostIsLeftAsFound":       testHostIsLeftAsFound,
	"FlushedRulesAreRestored": testFlushedRulesAreRestored,
	"WithoutIPv6":             testWithoutIPv6,
	"ManyVIPs":                testManyVIPs,

	"ClosedConnectionsAreNotCountedAfterLoss": testClosedConnectionsAreNotCountedAfterLoss,
	"DrainDoesNotWaitForALostReset":           testDrainDoesNotWaitForALostReset,
}

func TestKernelEngines(t *testing.T) { runOn(t, lab.KernelEngines, kernelBehaviours) }

// runOn names each test BEHAVIOUR/ENGINE.
func runOn(t *testing.T, engines []lab.Engine, tests map[string]func(*testing.T, lab.Engine)) {
	t.Parallel()
	for name, test := range tests {
		for _, e := range engines {
			t.Run(name+"/"+string(e), func(t *testing.T) { test(t, e) })
		}
	}
}
