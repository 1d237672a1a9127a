<!-- A domain as a user might write it, with no disk: firmware boots from one that is attached. -->
<domain type="qemu">
  <name>{name}</name>
  <maxMemory slots="4" unit="MiB">2048</maxMemory>
  <memory unit="MiB">320</memory>
  <memoryBacking>
    <source type="memfd"/>
    <access mode="shared"/>
  </memoryBacking>
  <vcpu>2</vcpu>
  <os>
    <type arch="x86_64" machine="pc">hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <cpu>
    <numa>
      <cell id="0" cpus="0-1" memory="320" unit="MiB"/>
    </numa>
  </cpu>
  <devices>
    <serial type="file">
      <source path="{home}/{name}.log"/>
    </serial>
    <channel type="unix">
      <source mode="bind" path="{home}/{name}.agent"/>
      <target type="virtio" name="org.qemu.guest_agent.0"/>
    </channel>
    <rng model="virtio">
      <backend model="random">/dev/urandom</backend>
    </rng>
    <controller type="usb" model="none"/>
    <memballoon model="none"/>
  </devices>
</domain>
