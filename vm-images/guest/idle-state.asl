// Tells Linux that the first CPU has one idle state, the plain halt.
// QEMU describes none, so Linux runs no idle governor, and then keeps its tick going for a further
// period after each wake-up. That is a third of the wake-ups of a lightly loaded emulated guest.
DefinitionBlock ("", "SSDT", 2, "PNSTCK", "IDLE", 1)
{
    External (\_SB.CPUS.C000, ProcessorObj)

    Scope (\_SB.CPUS.C000)
    {
        Name (_CST, Package () {
            1,
            // The register, the type (C1), the latency in microseconds, and the power.
            Package () { ResourceTemplate () { Register (FFixedHW, 0, 0, 0) }, 1, 1, 0 }
        })
    }
}
