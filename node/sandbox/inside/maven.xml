<!-- Sends Maven to the mirror that the profile template `maven` has found on a member's machine. -->
<settings>
  <mirrors>
    <mirror>
      <id>umbra</id>
      <mirrorOf>central</mirrorOf>
      <url>${env.UMBRA_MAVEN_MIRROR}</url>
    </mirror>
  </mirrors>
</settings>
