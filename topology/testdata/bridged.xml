<system version="1">
  <cpu numaid="0" affinity="00000000,ffffffff">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:13:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="80"><nvlink target="0000:14:00.0" count="12" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:14:00.0" class="0x030200" link_speed="16 GT/s" link_width="16">
        <gpu dev="0" sm="80"><nvlink target="0000:13:00.0" count="12" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:1c:00.0" class="0x020700" link_speed="16 GT/s PCIe/s" link_width="16">
        <nic>
          <net name="mlx5_0" dev="0" speed="200000" port="1" gdr="1"/>
          <net name="mlx5_1" dev="1" speed="200000" port="2" gdr="1"/>
        </nic>
      </pci>
    </pci>
    <nic><net name="eth0" dev="3" speed="25000" port="0" gdr="0"/></nic>
  </cpu>
  <cpu numaid="1" affinity="ffffffff,00000000">
    <pci busid="0000:80:00.0" class="0x060400" link_speed="Unknown" link_width="0">
      <pci busid="0000:82:00.0" class="0x060400" link_speed="" link_width="16">
        <pci busid="0000:8a:00.0" class="0x030200" link_speed="8.0 GT/s" link_width="8">
          <gpu dev="2" sm="80"><nvlink target="0000:8B:00.0" count="12" tclass="0x030200"/></gpu>
        </pci>
        <pci busid="0000:8b:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
          <gpu dev="3" sm="80"><nvlink target="0000:8a:00.0" count="12" tclass="0x030200"/></gpu>
        </pci>
      </pci>
      <pci busid="0000:8c:00.0" class="0x020700" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic><net name="mlx5_2" dev="2" speed="200000" port="1" gdr="1"/></nic>
      </pci>
    </pci>
  </cpu>
</system>
